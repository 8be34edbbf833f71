"""The loops around a running instruction: which instructions belong to each, and its source if that is what runs."""

from __future__ import annotations

import ast
import linecache
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType, FrameType

from gradviz.record.cpython.bytecode import loops_around
from gradviz.record.cpython.recompiling import Function, nested_in
from gradviz.record.source import cells
from gradviz.record.source.loop_bodies import LoopSyntax, compile_body, loops_in

Span = tuple[tuple[int, int], tuple[int, int]]  # from a line and a column to a line and a column


@dataclass(frozen=True, eq=False)
class Loop:
    """One loop of a function, as offsets of instructions. Some instructions, such as a handler's, lie in no set."""

    code: CodeType
    in_body: frozenset[int]
    in_header: frozenset[int]
    outside: frozenset[int]
    syntax: LoopSyntax | None  # None if the source is missing, or has been edited

    @cached_property
    def start(self) -> int:
        """The offset at which each iteration begins."""
        return min(self.in_body)

    @cached_property
    def header_lines(self) -> set[int]:
        """The lines that hold a part of the header or the start of the body, which may be the same line."""
        offsets = {*self.in_header, self.start}
        return {line for index, (line, *_) in enumerate(self.code.co_positions()) if 2 * index in offsets and line}

    @cached_property
    def body(self) -> CodeType | None:
        """One iteration as code of its own. None without source, or if it cannot stand alone, as with `await`."""
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            return compile_body(self.syntax, self.code, self.code.co_filename) if self.syntax else None
        return None


def loops_at(frame: FrameType) -> list[Loop]:
    """List the loops whose body the frame is in, innermost first."""
    code, offset = frame.f_code, frame.f_lasti
    if not (in_bytecode := loops_around(code, offset)) and not code.co_exceptiontable:
        return []
    if (loops := _loops_of(code, code.co_filename)) is None:
        return [_without_source(code, code.co_filename, each.start, each.end) for each in in_bytecode]
    return [loop for loop in loops if loop.in_header and offset in loop.in_body]


def calls_of(code: CodeType) -> Loop | None:
    """Give the loop whose iterations are the calls of a function. None for other code, or without source."""
    return next((loop for loop in _loops_of(code, code.co_filename) or () if not loop.in_header), None)


@lru_cache(maxsize=1024)
def _without_source(code: CodeType, filename: str, start: int, end: int) -> Loop:
    inside = frozenset(range(start, end + 2, 2))
    return Loop(code, inside, frozenset(), frozenset(range(0, len(code.co_code), 2)) - inside, None)


@lru_cache(maxsize=1024)
def _loops_of(code: CodeType, filename: str) -> list[Loop] | None:
    """Find a function's loops, the inner ones first. The file is part of the key, since equal code may lie in two."""
    if (source := _source_of(code)) is None:
        return None
    spans = {
        2 * index: ((first, start), (last, end))
        for index, (first, last, start, end) in enumerate(code.co_positions())
        if first is not None and last is not None and start is not None and end
    }

    def within(nodes: Sequence[ast.stmt | ast.expr]) -> set[int]:
        begin, end = (_span(nodes[0])[0], _span(nodes[-1])[1]) if nodes else ((0, 0), (0, 0))
        return {offset for offset, span in spans.items() if begin <= span[0] and span[1] <= end}

    loops = []
    for syntax in _syntax_of(source, _indent_of(filename)):
        node, in_body = syntax.node, within(syntax.statements)
        if not in_body:
            continue
        if isinstance(node, Function):
            first_line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            if (getattr(node, "name", "<lambda>"), first_line) == (code.co_name, code.co_firstlineno):
                loops.append(Loop(code, frozenset(in_body), frozenset(), frozenset(), syntax))
            continue
        in_header = within([node]) - in_body - within(getattr(node, "orelse", []))
        if in_header:  # else it is the loop of a function around this one
            outside = frozenset(spans.keys() - in_body - in_header)
            loops.append(Loop(code, frozenset(in_body), frozenset(in_header), outside, syntax))
    return sorted(loops, key=lambda loop: len(loop.in_body))


def _source_of(code: CodeType) -> str | None:
    """Give the text that the code was compiled from. A file's may have been edited since, and a cell's cannot."""
    filename = code.co_filename
    if cells.cell_source(filename) or not os.path.isfile(filename):
        return "".join(linecache.getlines(filename)) or None
    linecache.checkcache(filename)
    source = "".join(linecache.getlines(filename))
    is_same = any(each == code and [*each.co_positions()] == [*code.co_positions()] for each in _codes_in(source))
    return source if is_same else None


def _codes_in(source: str) -> Iterator[CodeType]:
    with suppress(SyntaxError, ValueError):
        module = _compiled(source)
        yield module
        yield from nested_in(module)


@lru_cache(maxsize=16)
def _compiled(source: str) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        return compile(source, "<compared>", "exec", dont_inherit=True)


def _indent_of(filename: str) -> int:
    """Give the column at which the code begins, which is 0 unless it ends the line of a magic."""
    cell = cells.cell_source(filename)
    if cell is None or "\n" in (code := cell.python.strip()):
        return 0
    typed = "".join(cell.lines[cell.python.rstrip().count("\n") + cell.first_line - 1 :][:1]).rstrip()
    return len(typed.removesuffix(code).encode()) if typed.endswith(code) else 0


@lru_cache(maxsize=16)
def _syntax_of(source: str, indent: int) -> list[LoopSyntax]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []
    cells.shift_right(tree, indent)
    return list(loops_in(tree))


def _span(node: ast.stmt | ast.expr) -> Span:
    first = min([node, *getattr(node, "decorator_list", ())], key=lambda each: each.lineno)
    return (first.lineno, first.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
