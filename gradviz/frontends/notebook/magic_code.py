"""Compiles a magic's code so that its lines and columns are those of the cell that the user sees."""

from __future__ import annotations

import ast
import inspect
import io
import re
import textwrap
import tokenize
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from IPython.core.error import InputRejected

from gradviz.errors import UsageError, WrongValueError
from gradviz.frontends.notebook.magic_line import parse_magic_line
from gradviz.record.source import cells
from gradviz.record.source.last_expression import keeping_shown

# Cell magics that only run the Python below them. IPython would compile it without the cell's name or lines.
_WRAPPER = re.compile(r"\s*%%(time|timeit|prun|capture|gradcheck)(\s|$)")
_LINE_CHECK = re.compile(r"\s*(?:[\w.]+\s*=\s*)?%gradcheck(\s.*|)")
# A line that does nothing that a check could follow.
_ASIDE = re.compile(r"\s*(#.*|!.*|%(gradfix|(re)?load_ext|pip|conda)\b.*|\?.*|\S+\?|import gradviz|)\s*")


@dataclass(frozen=True, slots=True)
class MagicCode:
    statements: CodeType
    last_expression: CodeType | None
    is_silenced: bool = False  # it ends in a semicolon
    is_assigned: bool = False  # as in `report = %gradcheck step()`
    repeats: str | None = None  # the name of the cell, if it is one that has run already


def compile_cell(shell: Any, line: str, body: str) -> MagicCode:
    """Compile the body of `%%gradcheck`, given the rest of the magic's own line."""
    header = f"%%gradcheck {line}".rstrip()
    number, lines, row = _find_header("%%gradcheck", line) or (_current_number(shell), [header], 0)
    return _compile_body(shell, number, lines[: row + 1], body)


def compile_line(shell: Any, line: str, code: str) -> MagicCode:
    """Compile the code that ends the line of `%gradcheck` or, if there is none, the cell that ran last."""
    number, lines, row = _find_header("%gradcheck", line) or (_current_number(shell), [f"%gradcheck {line}"], 0)
    compiled = _compile_rest(shell, number, lines, row, code) if _is_code(code) else _compile_last_cell(shell, number)
    return replace(compiled, is_assigned=lines[row].partition("%gradcheck")[0].rstrip().endswith("="))


def _compile_last_cell(shell: Any, current: int) -> MagicCode:
    """Compile the newest cell that holds code. Of one that holds a check, that is the code which it checked."""
    for number, text in reversed(list(enumerate(shell.history_manager.input_hist_raw[:current]))):
        lines = textwrap.dedent(text).splitlines()
        checks = [(row, code) for row, line in enumerate(lines) if (code := _checked_by(line)) is not None]
        if all(map(_ASIDE.fullmatch, lines)) or (checks and not _is_code(checks[-1][1])):
            continue
        if checks:
            compiled = _compile_rest(shell, number, lines, *checks[-1])
        elif found := cells.as_run(number):
            compiled = _compile(shell, *found)
        else:
            compiled = _compile_body(shell, number, [], text)
        return replace(compiled, repeats=f"Cell In[{number}]")
    raise WrongValueError(
        "%gradcheck has no code to check, and no cell has run: write %gradcheck loss_fn(model(x), y)."
    )


def _checked_by(line: str) -> str | None:
    """Give the code of the `%gradcheck` on this line, which may be empty. None for any other line."""
    try:
        return parse_magic_line(match[1], has_code=True).code if (match := _LINE_CHECK.fullmatch(line)) else None
    except UsageError:
        return ""


def _is_code(text: str) -> bool:
    return bool(text) and not text.startswith("#")


def _compile_body(shell: Any, number: int, header: list[str], body: str) -> MagicCode:
    """Compile what stands below a cell's header, without magics such as `%%time`."""
    lines = textwrap.dedent(body).splitlines()
    start = next((row for row, line in enumerate(lines) if line.strip() and not _WRAPPER.match(line)), len(lines))
    if start < len(lines) and lines[start].startswith("%%") and not header:
        raise WrongValueError(f"Cell In[{number}], which ran last, is not Python: run the cell to check once more.")
    above = len(header) + start
    try:
        python = _with_lines_kept(lines[start:], shell.transform_cell("\n".join(lines[start:]) + "\n"))
    except SyntaxError as error:
        raise _syntax_error(error, number, above) from None
    cell = cells.Cell(number, (*header, *lines), 1, "\n" * above + python)
    return _compile(shell, cells.register(cell), cell)


def _compile_rest(shell: Any, number: int, lines: list[str], row: int, code: str) -> MagicCode:
    """Compile the code that ends one line of a cell."""
    cell = cells.Cell(number, tuple(lines), 1, "\n" * row + code + "\n")
    return _compile(shell, cells.register(cell), cell, len(lines[row].rstrip().removesuffix(code).encode()))


def _find_header(magic: str, line: str) -> tuple[int, list[str], int] | None:
    """Find the cell in which the magic stands. Give its number, its lines, and the index of the magic's line."""
    found = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if cell := cells.cell_source(frame.f_code.co_filename):
            lines = list(cell.lines)
            running = frame.f_lineno + cell.first_line - 2
            # Under another cell magic, such as %%capture, the outermost cell is the one on the screen.
            last = len(lines) if "".join(lines[running : running + 1]).startswith("%%") else running + 1
            for row in range(running, min(last, len(lines))):
                if magic in lines[row] and lines[row].rstrip().endswith(line.strip()):
                    found = cell.number, lines, row
                    break
    return found


def _current_number(shell: Any) -> int:
    # Versions of IPython differ in when they count up `execution_count`.
    return max(len(shell.history_manager.input_hist_raw) - 1, 1)


def _with_lines_kept(typed: list[str], python: str) -> str:
    """Put back the lines that IPython drops on joining a continued `!command`, so that line numbers stay right."""
    lines = python.splitlines()
    joining = False
    for row, line in enumerate(typed):
        if joining and len(lines) < len(typed):
            lines.insert(row, "")
        joining = line.endswith("\\") and row < len(lines) and not lines[row].endswith("\\")
    return "\n".join(lines) + "\n"


def _compile(shell: Any, filename: str, cell: cells.Cell, column: int = 0) -> MagicCode:
    """Compile a cell into its statements and, if it ends in one, its last expression."""
    try:
        tree = ast.parse(cell.python, filename)
        if not tree.body:
            raise WrongValueError("%%gradcheck has no code to check: put it above the cell's code.")
        cells.shift_right(tree, column)
        tree = shell.transform_ast(tree)
        last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
        statements = shell.compile(tree, filename, "exec")
        if last is None:
            return MagicCode(statements, None)
        is_silenced = _ends_in_semicolon(cell.python)
        return MagicCode(statements, shell.compile(keeping_shown(last.value), filename, "eval"), is_silenced)
    except SyntaxError as error:
        raise _syntax_error(error, cell.number, cell.first_line - 1) from None
    except InputRejected as error:
        raise WrongValueError(f"An IPython extension rejected the code ({error}): change it.") from None


def _ends_in_semicolon(python: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(python).readline)
    return [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT][-1] == ";"


def _syntax_error(error: SyntaxError, number: int, lines_above: int) -> WrongValueError:
    place = f"Cell In[{number}], line {(error.lineno or 1) + lines_above}"
    return WrongValueError(f"{place} has a syntax error ({error.msg}), so nothing was run: correct it.")
