"""From a variable to the line that built it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from pytensor.graph.basic import Apply, Variable

from gradviz.backends.frames import source_in
from gradviz.backends.pytensor import internals
from gradviz.backends.pytensor.vocabulary import name_of
from gradviz.backends.run import Run
from gradviz.trace.source import NO_STACK, Stack

_RUNNER = Run.record.__code__.co_filename
_NEARBY_LINES = 30


def _is_rewritten(stack: Stack) -> bool:
    return any(internals.REWRITING_FOLDER in frame.file for frame in stack.library_frames)


def _is_a_density(stack: Stack) -> bool:
    """Built by PyMC's `model.logp()`, whose line says nothing of the variable that the op belongs to."""
    return any(frame.file.startswith("pymc") and "logp" in frame._function for frame in stack.library_frames)


class Places:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._stacks: dict[Variable, Stack] = {}
        self._by_name: dict[tuple[Stack, str], Stack] = {}

    def of(self, variable: Variable) -> Stack:
        """Of its several stacks, the first with a line of the user's, and not that of a rewrite if it can be helped."""
        if variable not in self._stacks:
            stacks = [self._below_the_check(internals.places(trace)) for trace in internals.traces(variable)]
            best = max(stacks, key=lambda each: (each.source is not None, not _is_rewritten(each)), default=NO_STACK)
            self._stacks[variable] = best
        return self._stacks[variable]

    def of_leaf(self, variable: Variable, used_at: Stack) -> Stack:
        stack = self.of(variable)
        return stack if stack.source is not None or used_at.source is None else used_at

    def of_node(self, node: Apply, of_inputs: Iterable[Stack], around: Stack) -> Stack:
        """PyTensor keeps only a few frames, and a rewrite or PyMC builds ops far from the line that they stand for.

        Such an op is put on the last of its inputs' lines.
        """
        own = self.of(node.outputs[0])
        if own.source is not None and not _is_rewritten(own) and not _is_a_density(own):
            return own
        located = [(stack.source.line, stack) for stack in of_inputs if stack.source and not _is_a_density(stack)]
        if not located:
            return self.of_leaf(node.outputs[0], around)
        last = max(located, key=lambda pair: pair[0])[1]
        return last if own.source is None or _is_a_density(own) else self._naming(name_of(node.op), last)

    def _naming(self, op: str, after: Stack) -> Stack:
        """The next line that calls a function of the op's name, else the same."""
        self._run.note_unchecked("A rewrite dropped the lines of some ops, which were inferred from the source.")
        if (after, op) not in self._by_name:
            source = after.source
            assert source is not None
            lines, call = self._run.stacks.lines[source.file], re.compile(rf"\b{re.escape(op)}\(", re.IGNORECASE)
            nearby = enumerate(lines[source.line - 1 : source.line + _NEARBY_LINES], source.line)
            line = next((number for number, text in nearby if call.search(text)), source.line)
            outer = after.frames[: len(after.frames) - len(after.library_frames) - 1]
            self._by_name[after, op] = Stack((*outer, source_in(source.file, lines, line, source._function)))
        return self._by_name[after, op]

    def _below_the_check(self, places: list[internals.Place]) -> Stack:
        start = next((at for at, (file, _, _) in enumerate(places) if file == _RUNNER), 0)
        return self._run.stacks.of_lines(places[start:])
