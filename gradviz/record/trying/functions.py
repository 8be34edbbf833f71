"""The functions that a patch changes, and giving the live ones the patched code for a while."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from difflib import SequenceMatcher
from types import CodeType

from gradviz.record.cpython import recompiling
from gradviz.record.cpython.recompiling import Function, Witness
from gradviz.record.source.loop_bodies import LoopNode, body_as_module
from gradviz.record.trying.units import Unit, compiled

_IS_CHECKED = "gradviz_is_checked"


class PatchedCode:
    """One unit's code with the patch. Each function whose own body has changed has a witness.

    `loop_body` is the checked code if that is the body of a watched loop. It is then patched as a function is.
    """

    def __init__(self, unit: Unit, loop_body: CodeType | None = None) -> None:
        self.unit = unit
        self.tree = unit.after
        self.witnesses: list[Witness] = []
        self._replacements: dict[tuple[int, object], CodeType] = {}
        if not unit.revision.hunks:
            return
        if loop_body is not None and loop_body.co_filename == unit.filename:
            _mark_loop(unit, loop_body)
        self.tree = copy.deepcopy(unit.after)
        old, new = _functions_in(unit.before), _functions_in(self.tree)
        pairs = matches(*([getattr(each, "name", "") for each in functions] for functions in (old, new)))
        changed = [(new[right], old[left]) for left, right in pairs if _body_of(old[left]) != _body_of(new[right])]
        self.witnesses = [recompiling.prepare(edited, original) for edited, original in changed]
        self._replacements = self._changed_codes()
        if loop_body is not None:
            for loop in _checked_loops(self.tree):
                self._replacements[self._key_of(loop_body)] = self.compile(body_as_module(loop))

    def compile(self, part: ast.Module | ast.Expression) -> CodeType:
        """Compile a part of `tree`."""
        code = compiled(part, self.unit.patched_filename, self.tree)
        return recompiling.with_witnesses(code, {each.placeholder: each for each in self.witnesses})

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the patched code to each live function that it concerns, until the block ends.

        The function objects stay, so that decorators, bound methods and imported names all lead to the patched code.
        """
        with self.unit.readable(), ExitStack() as undo:
            for function in recompiling.functions_from(self.unit.filename) if self._replacements else ():
                old = function.__code__
                new = self._replacements.get(self._key_of(old))
                if new is not None and new.co_freevars == old.co_freevars:
                    undo.callback(setattr, function, "__code__", old)
                    function.__code__ = new
            yield

    def _key_of(self, live: CodeType) -> tuple[int, object]:
        return live.co_firstlineno + self.unit.revision.first_line - 1, recompiling.signature_of(live)

    def _changed_codes(self) -> dict[tuple[int, object], CodeType]:
        """Give the patched code of each function that is changed or holds a changed one, by its line and signature."""
        before = self.unit.before
        old = list(recompiling.nested_in(compiled(before, self.unit.filename, before)))
        new = list(recompiling.nested_in(self.compile(self.tree)))
        return {
            (old[left].co_firstlineno, recompiling.signature_of(old[left])): new[right]
            for left, right in matches(*([code.co_qualname for code in codes] for codes in (old, new)))
            if recompiling.witnesses_in(new[right])
        }


def matches(old: Sequence[object], new: Sequence[object]) -> list[tuple[int, int]]:
    """Pair the positions of equal items, keeping their order."""
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return [(left + offset, right + offset) for left, right, size in blocks for offset in range(size)]


def outline_of(node: ast.AST) -> str:
    """Write what running the node does at once: all but the bodies of its functions and of a checked loop."""
    node = copy.deepcopy(node)
    for function in _functions_in(node):
        function.body = []
    for loop in _checked_loops(node):
        loop.body, loop.elt = [], ast.Constant(None)  # type: ignore[union-attr]
    return ast.dump(node)


def _mark_loop(unit: Unit, body: CodeType) -> None:
    """Mark the loop that has this body in both of the unit's trees. The mark lasts through a copy."""
    line = min(line for _, _, line in body.co_lines() if line) + unit.revision.first_line - 1
    old, new = _loops_in(unit.before), _loops_in(unit.after)
    pairs = matches(*([type(loop) for loop in loops] for loops in (old, new)))
    for left, right in [pair for pair in pairs if old[pair[0]].lineno == line][:1]:
        for loop in (old[left], new[right]):
            setattr(loop, _IS_CHECKED, True)


def _checked_loops(tree: ast.AST) -> list[LoopNode]:
    return [loop for loop in _loops_in(tree) if hasattr(loop, _IS_CHECKED)]


def _loops_in(tree: ast.AST) -> list[LoopNode]:
    loops = (node for node in ast.walk(tree) if isinstance(node, LoopNode))
    return sorted(loops, key=lambda loop: (loop.lineno, loop.col_offset))


def _functions_in(tree: ast.AST) -> list[Function]:
    functions = (node for node in ast.walk(tree) if isinstance(node, Function))
    return sorted(functions, key=lambda function: (function.lineno, function.col_offset))


def _body_of(function: Function) -> list[str]:
    return [outline_of(part) for part in ([function.body] if isinstance(function, ast.Lambda) else function.body)]
