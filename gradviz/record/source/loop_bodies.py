"""The loops around a running instruction, as the source has them, and each one's body as code of its own."""

from __future__ import annotations

import ast
import copy
import linecache
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType, FrameType

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)

LoopNode = ast.For | ast.While | ast.ListComp | ast.SetComp | ast.GeneratorExp
Span = tuple[tuple[int, int], tuple[int, int]]  # from a line and a column to a line and a column


@dataclass(frozen=True, eq=False)
class SourceLoop:
    """One loop of a function. It tells of each instruction whether it lies in the body, or elsewhere in the loop."""

    node: LoopNode
    code: CodeType
    in_body: frozenset[int]  # offsets
    in_header: frozenset[int]
    start: int  # the offset at which each iteration's body begins

    @property
    def header_lines(self) -> set[int]:
        """The lines that hold a part of the header or the start of the body, which may be the same line."""
        offsets = {*self.in_header, self.start}
        return {line for index, (line, *_) in enumerate(self.code.co_positions()) if 2 * index in offsets and line}

    @cached_property
    def body(self) -> CodeType:
        """The body alone, to be run once in a namespace that holds the function's variables. Its lines stay."""
        statements = [_OutOfFunction().visit(each) for each in copy.deepcopy(_statements(self.node))]
        once = ast.While(ast.Constant(True), [*statements, ast.Break()], [])
        module = ast.fix_missing_locations(ast.Module([ast.copy_location(once, self.node)], []))
        code = compile(module, self.code.co_filename, "exec", dont_inherit=True)
        return code.replace(co_name=self.code.co_name, co_qualname=self.code.co_qualname)


def loops_at(frame: FrameType) -> list[SourceLoop]:
    """List the loops whose body the frame is in, innermost first. A function without source has none."""
    return [loop for loop in _loops_of(frame.f_code, frame.f_code.co_filename) if frame.f_lasti in loop.in_body]


@lru_cache(maxsize=1024)
def _loops_of(code: CodeType, filename: str) -> list[SourceLoop]:
    """Find a function's loops, the inner ones first. The file is part of the key, since equal code may lie in two."""
    spans = {
        2 * index: ((first, start), (last, end))
        for index, (first, last, start, end) in enumerate(code.co_positions())
        if first is not None and last is not None and start is not None and end is not None
    }
    loops = []
    for node in _loop_nodes("".join(linecache.getlines(filename))):
        statements = _statements(node)
        body = _span(statements[0])[0], _span(statements[-1])[1]
        in_body = {offset for offset, span in spans.items() if _is_within(span, body)}
        in_header = {offset for offset, span in spans.items() if _is_within(span, _span(node))} - in_body
        if in_body and in_header:  # else it is the loop of a function around this one, or of one inside it
            loops.append(SourceLoop(node, code, frozenset(in_body), frozenset(in_header), min(in_body)))
    return sorted(loops, key=lambda loop: len(loop.in_body))


@lru_cache(maxsize=64)
def _loop_nodes(source: str) -> list[LoopNode]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, LoopNode)]


def _statements(node: LoopNode) -> list[ast.stmt]:
    return [ast.copy_location(ast.Expr(node.elt), node.elt)] if isinstance(node, _COMPREHENSIONS) else node.body


def _span(node: ast.stmt | ast.expr) -> Span:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def _is_within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class _OutOfFunction(ast.NodeTransformer):
    """Rewrites what only a function or a loop may hold, so that the statements can run once, by themselves."""

    def __init__(self) -> None:
        self._inner_loops = 0

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, _SCOPES):
            return node
        if isinstance(node, ast.Return) or (isinstance(node, ast.Continue) and not self._inner_loops):
            return ast.copy_location(ast.Break(), node)
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        is_loop = isinstance(node, ast.For | ast.While)
        self._inner_loops += is_loop
        node = self.generic_visit(node)
        self._inner_loops -= is_loop
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return node.value or ast.copy_location(ast.Constant(None), node)
        return node
