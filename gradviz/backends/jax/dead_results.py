"""Telling from the source that a statement throws away what it computes. JAX changes nothing in place."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from gradviz.record.source.host_flow import parse_cell
from gradviz.trace.source import Source, Stack, expression

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_HAND_ON = ("<lambda>", "<listcomp>", "<dictcomp>", "<genexpr>")  # functions that always return what they compute


def is_thrown_away(op: Stack, gradient: Stack, lines: Mapping[str, Sequence[str]]) -> bool:
    """Say whether an op's result ends in a bare expression, or in a local name that nothing reads.

    Only the function that took the gradient counts, and those that it calls. Code around it may call a step once
    just to have it checked.
    """
    frames = op.user_frames
    pairs = enumerate(zip(frames, gradient.user_frames, strict=False))
    shared = next((depth for depth, (ours, theirs) in pairs if ours != theirs), 0)
    for frame in reversed(frames[shared:]):
        nodes = ast.walk(parse_cell(lines.get(frame.file, ())))
        around = [node for node in nodes if isinstance(node, ast.stmt) and _spans(node, frame.line)]
        if around and not (isinstance(around[-1], ast.Return) or frame._function in _HAND_ON):
            return _discards(frame, around)
    return False


def _discards(frame: Source, around: Sequence[ast.stmt]) -> bool:
    """Judge the innermost of the statements around a running expression."""
    function = next((node for node in reversed(around) if isinstance(node, _Function)), None)
    match statement := around[-1]:
        case ast.Expr():  # unless the result is an argument, as of `print` or `append`
            return statement.lineno == frame.line and frame.code.startswith(expression(frame))
        case ast.Assign(targets=[ast.Name(id=name)]) if function is not None:
            return not _may_be_read(name, statement, function, around)
    return False


def _may_be_read(name: str, statement: ast.stmt, function: _Function, around: Sequence[ast.stmt]) -> bool:
    if any(isinstance(node, ast.For | ast.While) and node.lineno > function.lineno for node in around):
        return True
    return any(
        name in node.names
        if isinstance(node, ast.Global | ast.Nonlocal)
        else isinstance(node, ast.Name) and node.id == name and node.lineno > (statement.end_lineno or 0)
        for node in ast.walk(function)
    )


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
