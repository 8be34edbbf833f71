"""Notebook cells as the user sees them, found from the made-up file names that IPython compiles them under."""

from __future__ import annotations

import ast
import linecache
import sys
import textwrap
from dataclasses import dataclass
from typing import Any

from gradviz.record.source.cell_numbers import CELL_MAGIC, cell_numbers


@dataclass(frozen=True, slots=True)
class Cell:
    number: int
    lines: tuple[str, ...]  # as typed, less any indentation that all of them share, so that column offsets match
    first_line: int  # the line in `lines` that is line 1 of the compiled code
    python: str  # what was compiled: no magics, and the code object's line numbers

    @property
    def name(self) -> str:
        return f"Cell In[{self.number}]"


_compiled_by_magics: dict[str, Cell] = {}


def register(cell: Cell) -> str:
    """Give a magic's code a file name in IPython's cache, so that tracebacks, `inspect` and AutoGraph find it too."""
    filename: str = _shell().compile.cache(cell.python, cell.number, raw_code=f"{cell.name} {cell.python}")
    _compiled_by_magics[filename] = cell
    return filename


def cell_source(filename: str) -> Cell | None:
    """The cell that was compiled under this name; None for an ordinary file."""
    if filename in _compiled_by_magics:
        return _compiled_by_magics[filename]
    shell = _shell()
    number = cell_numbers(shell).get(filename)
    if number is None:
        return None
    python = "".join(linecache.getlines(filename))
    lines = textwrap.dedent(_as_typed(shell, number, python)).splitlines()
    blank = count_leading_blanks(lines)
    compiled = python.rstrip().splitlines()
    is_cell_magic = blank < len(lines) and lines[blank].startswith("%%")
    if not is_cell_magic and len("\n".join(lines[blank:]).rstrip().splitlines()) != len(compiled):
        # IPython joined the lines of a continued magic. The right code matters more than the right number.
        lines[blank:] = compiled
    return Cell(number, tuple(lines), blank + 1, python)


def compiled_cells() -> dict[str, Cell]:
    """Every cell, and the code of every magic, by the name that it was compiled under."""
    return {filename: cell for filename in list(cell_numbers(_shell())) if (cell := cell_source(filename))}


def as_run(number: int) -> tuple[str, Cell] | None:
    """The Python of a cell of the history, with the name that it was compiled under. None if a magic has hidden it."""
    typed = _shell().history_manager.input_hist_raw[number].split()
    for filename, cell in compiled_cells().items():
        is_that_cell = cell.number == number and " ".join(cell.lines).split() == typed
        if is_that_cell and not cell.python.lstrip().startswith(CELL_MAGIC):
            return filename, cell
    return None


def all_cells() -> list[Cell]:
    """Every cell that has run, oldest first. For a `%%gradcheck` cell, `python` is its body."""
    longest: dict[int, Cell] = {}
    for cell in compiled_cells().values():
        if cell.number not in longest or cell.python.count("\n") > longest[cell.number].python.count("\n"):
            longest[cell.number] = cell
    return [longest[number] for number in sorted(longest)]


def count_leading_blanks(lines: list[str]) -> int:
    """How many lines IPython drops from the top of a cell."""
    return next((position for position, line in enumerate(lines) if line.strip()), 0)


def shift_right(tree: ast.AST, columns: int) -> None:
    """Give a line magic's code the columns that it has behind the magic's name."""
    for node in ast.walk(tree):
        for attribute in ("col_offset", "end_col_offset"):
            if getattr(node, attribute, None) is not None:
                setattr(node, attribute, getattr(node, attribute) + columns)


def _shell() -> Any:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def _as_typed(shell: Any, number: int, python: str) -> str:
    """The cell's text from the history, where a silent run or a `%reset` has not put the two out of step."""
    history = shell.history_manager
    known = history.input_hist_parsed if history is not None else []
    if number < len(known) and known[number] == python.rstrip("\n"):
        return str(history.input_hist_raw[number])
    return python
