"""A patch in the loop of which one iteration is checked, as in the replay of a watched step."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradviz.errors import WrongStateError
from gradviz.record.cpython.recompiling import with_witnesses
from gradviz.record.request import Target
from gradviz.record.source.loop_bodies import LoopSyntax, Origin, compile_body, loops_in, origin_of
from gradviz.record.source.names import without_partials
from gradviz.record.trying.functions import PatchedCode, outline_of
from gradviz.record.trying.units import Unit


@contextmanager
def body_in_place(code: PatchedCode, target: Target) -> Iterator[None]:
    """Give the patch to the target, if that is an iteration of a loop in this code.

    Raise if the patch also changes the rest of the loop's function.
    """
    with ExitStack() as undo:
        if origin := _origin_in(code.unit, target):
            old, new = (_find(tree, origin, line) for tree, line in _without_body(code.unit, origin))
            if old.function and new.function and _outline_of_body(old.function) != _outline_of_body(new.function):
                raise WrongStateError(
                    f"The patched line of `{origin.code.co_name}` ran before the loop, and only the bad step can be "
                    "run again: make the edit, and run the code again."
                )
            loop = _find(code.tree, origin, new.node.lineno)
            for witness in code.witnesses:
                if loop.function and witness.line == loop.function.lineno:
                    witness.note()
            body = compile_body(loop, origin.code, code.unit.patched_filename)
            function = _function_of(target)
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = with_witnesses(body, {each.placeholder: each for each in code.witnesses})
        yield


def changes_set_up(unit: Unit, target: Target) -> bool:
    """Say whether the patch changes what the unit does at once, apart from the body of the target's loop."""
    origin = _origin_in(unit, target)
    before, after = (tree for tree, _ in _without_body(unit, origin)) if origin else (unit.before, unit.after)
    return outline_of(before) != outline_of(after)


def _function_of(target: Target) -> Any:
    """Give the user's function, which the target's call may wrap."""
    return without_partials(target.roots[0] if target.roots else target.call)


def _origin_in(unit: Unit, target: Target) -> Origin | None:
    origin = origin_of(getattr(_function_of(target), "__code__", None))
    return origin if origin and origin.code.co_filename == unit.filename else None


def _without_body(unit: Unit, origin: Origin) -> Iterator[tuple[ast.Module, int]]:
    """Copy the unit without the patch and with it, and empty the loop. Each copy comes with the loop's line."""
    compiled_line = origin.loop.node.lineno
    lines = compiled_line + unit.revision.first_line - 1, unit.revision.line_of(compiled_line)
    for tree, line in zip(copy.deepcopy((unit.before, unit.after)), lines, strict=True):
        node = _find(tree, origin, line).node
        for field in {"body", "elt", "key", "value"}.intersection(node._fields):
            setattr(node, field, [])
        yield tree, line


def _find(tree: ast.AST, origin: Origin, line: int) -> LoopSyntax:
    node = origin.loop.node
    alike = (each for each in loops_in(tree) if type(each.node) is type(node))
    return min(alike, key=lambda each: (abs(each.node.lineno - line), abs(each.node.col_offset - node.col_offset)))


def _outline_of_body(function: ast.AST) -> str:
    body = vars(function)["body"]
    return outline_of(ast.Module(body, []) if isinstance(body, list) else body)
