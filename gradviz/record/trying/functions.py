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
from gradviz.record.trying.units import Unit, compiled


class PatchedCode:
    """One unit's code with the patch. Each function whose own body has changed has a witness."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.tree = unit.after
        self.witnesses: list[Witness] = []
        self._replacements: dict[tuple[int, object], CodeType] = {}
        if not unit.revision.hunks:
            return
        self.tree = copy.deepcopy(unit.after)
        old, new = _functions_in(unit.before), _functions_in(self.tree)
        pairs = matches(*([getattr(each, "name", "") for each in functions] for functions in (old, new)))
        changed = [(new[right], old[left]) for left, right in pairs if _body_of(old[left]) != _body_of(new[right])]
        self.witnesses = [recompiling.prepare(edited, original) for edited, original in changed]
        self._replacements = self._changed_codes()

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
                line = old.co_firstlineno + self.unit.revision.first_line - 1
                new = self._replacements.get((line, recompiling.signature_of(old)))
                if new is not None and new.co_freevars == old.co_freevars:
                    undo.callback(setattr, function, "__code__", old)
                    function.__code__ = new
            yield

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
    """Write what running the node does at once: all but the bodies of the functions that it defines."""
    node = copy.deepcopy(node)
    for function in _functions_in(node):
        function.body = []
    return ast.dump(node)


def _functions_in(tree: ast.AST) -> list[Function]:
    functions = (node for node in ast.walk(tree) if isinstance(node, Function))
    return sorted(functions, key=lambda function: (function.lineno, function.col_offset))


def _body_of(function: Function) -> list[str]:
    return [outline_of(part) for part in ([function.body] if isinstance(function, ast.Lambda) else function.body)]
