"""Getting back values that were let go, by running their ops again on what was kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from gradviz.errors import WrongStateError
from gradviz.record.keeping.holds import Holds
from gradviz.record.log import Step, Value, ancestry
from gradviz.trace.roles import LEAVES, Role

# A stop ends the way back, or a state that is carried from step to step would lead through the whole run.
_NEVER_RECOMPUTED = LEAVES | {Role.STOP, Role.SHAPE, Role.EXIT, Role.ASSIGN, Role.HOST_CALL, Role.EXCHANGE}
_PARTS = 4  # a walk backwards through a pass holds one of so many parts of it at a time


class Gone(WrongStateError):
    """A value is needed that was let go and cannot be computed again."""

    def __init__(self) -> None:
        super().__init__(
            "The tensors that this needs were let go to save memory: check a smaller batch, or edit the code and "
            "check again."
        )


class Recall:
    """The values that are back for a while."""

    def __init__(self, holds: Holds) -> None:
        self._holds = holds
        self.has_refused = False  # it has raised `Gone`
        self._back: dict[Value, int] = {}  # each with its bytes
        self._longest = 0  # the most bytes that one call has computed

    @property
    def held_bytes(self) -> int:
        return sum(self._back.values())

    def is_anchor(self, value: Value) -> bool:
        """Say whether a value would be lost for good if it were let go."""
        return value.holder is not None or not self._can_run(value.step)

    def is_possible(self, values: Iterable[Value]) -> bool:
        """Say whether all of these values are there, or can be computed again."""
        return self._plan(values) is not None

    def bring_back(self, values: Iterable[Value]) -> None:
        """Give these values their elements until `forget`, or raise `Gone`."""
        self._compute(set(values), spare=0)

    def offer(self, values: Iterable[Value]) -> None:
        """Bring back those of these values that can be, for a reader that can do without the others."""
        wanted = [value for value in values if value.is_gone]
        lost: set[Value] = set()
        behind = ancestry(wanted, ends_at=lambda step: not any(value.is_gone for value in step.outputs))
        for value in sorted(behind, key=lambda each: each.step.position):
            can_run = self._can_run(value.step) and lost.isdisjoint(value.step.inputs)
            if value.is_gone and not can_run and not self._take_back(value):
                lost.add(value)
        self.bring_back(value for value in wanted if value not in lost)

    def bring_back_in_turn(self, values: Iterable[Value], at: Step | None = None) -> None:
        """Do the same for one op of a walk backwards: earlier ones are forgotten, and the next ones come along.

        If the walk says which step it is `at`, only what it has passed is forgotten. A side trip for an early value,
        such as a mask that every layer reads, then does not cost the part in hand.
        """
        wanted = set(values)
        if any(value.is_gone for value in wanted):
            self._drop([value for value in self._back if at is None or value.step.position > at.position])
            self._compute(wanted, spare=None)

    def forget(self) -> None:
        """Let go again of all that was brought back."""
        self._drop(list(self._back))

    def _can_run(self, step: Step) -> bool:
        is_given = step.link is not None or not step.inputs or step.role in _NEVER_RECOMPUTED
        return not is_given and self._holds.can_recompute(step)

    def _take_back(self, value: Value) -> bool:
        if is_back := self._holds.take_back(value):
            value.is_gone, self._back[value] = False, self._holds.size_of(value)
        return is_back

    def _plan(self, values: Iterable[Value]) -> list[Step] | None:
        """List the ops to run, in their order. None if an anchor is gone."""
        steps: set[Step] = set()
        todo = [value for value in values if value.is_gone]
        for value in todo:  # which grows meanwhile
            if not value.is_gone or value.step in steps:
                continue
            if self._take_back(value):
                continue
            if not self._can_run(value.step):
                return None
            steps.add(value.step)
            todo += [each for each in value.step.inputs if each.is_gone]
        return sorted(steps, key=lambda step: step.position)

    def _compute(self, wanted: set[Value], spare: int | None) -> None:
        """Run the ops, and keep the wanted values and the last `spare` bytes of the others: by default, one part."""
        plan = self._plan(wanted)
        if plan is None:
            self.has_refused = True
            raise Gone
        sizes = {value: self._holds.size_of(value) for step in plan for value in step.outputs if value.is_gone}
        self._longest = max(self._longest, sum(sizes.values()))
        spare = self._longest // _PARTS if spare is None else spare
        for value in reversed(sizes):
            if (spare := spare - sizes[value]) < 0:
                break
            wanted.add(value)
        uses = Counter(value for step in plan for value in step.inputs)
        for step in plan:
            self._holds.recompute(step)
            for value in filter(sizes.__contains__, step.outputs):
                value.is_gone = False
                self._back[value] = sizes[value]
            uses.subtract(step.inputs)
            met = dict.fromkeys((*step.inputs, *step.outputs))
            self._drop([value for value in met if value in sizes and not uses[value] and value not in wanted])

    def _drop(self, values: list[Value]) -> None:
        if values:
            self._holds.let_go(values)
        for value in values:
            value.is_gone = True
            del self._back[value]
