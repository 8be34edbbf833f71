"""What the log lets go of, and when."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from gradviz.record.cpython.free_memory import return_free_memory
from gradviz.record.keeping.holds import Holds
from gradviz.record.keeping.recall import Recall
from gradviz.record.log import Holder, Log, PassRecord, Value, ancestry
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array

BUDGET = 2**26  # bytes of large values, up to which a run keeps everything
DEVICE_BUDGET = 2**20  # the same for those on an accelerator
SMALL = 2**11  # bytes: up to here, a value costs no more than its statistics and its step
WAITING = 2**25  # bytes of the newest anchors, which a pass that is yet to come may need
_FEWEST_WAITING = 4  # so many of the largest recent anchor may wait in any case
_RECENT = 64  # anchors
_MOST_KEPT_PASSES = 6
_FREED_AT_A_TIME = 2**27  # bytes that are let go before the system gets the free pages back
_FREED_BY_A_PASS = 2**24  # the same after a pass, which has also freed what the framework saved for it


class Keeper:
    """Decides for one log. The backend calls `tidy`, `after_pass` and `before_overwriting` while the code runs."""

    def __init__(self, log: Log, holds: Holds, keeps_anchors: bool = False) -> None:
        """With `keeps_anchors`, none is let go for its age."""
        self.is_lean = False
        self.repeats_passes = False  # as under toggles: each pass is taken from the log, so all anchors wait for it
        self._keeps_anchors = keeps_anchors
        self.recall = Recall(holds)
        self.samples: dict[Value, Array | None] = {}  # of the weights and gradients that were let go
        self.log = log
        self._holds = holds
        self._counted = self._sorted = 0  # how many steps
        self._bytes = self._device_bytes = 0  # of the large values that are held
        self._freed = 0  # bytes, since the system last got any back
        self._unsorted: dict[Value, int] = {}  # each with its bytes, like the next three
        self._waiting: dict[Value, int] = {}  # the oldest first
        self._weights: dict[Value, int] = {}
        self._pinned: dict[Value, int] = {}
        self._waiting_bytes = 0
        self._recent_sizes = deque([0], _RECENT)
        self._firsts: dict[object, PassRecord] = {}  # the first pass with each outcome
        self._repeats: set[PassRecord] = set()
        self._to_pin: list[PassRecord] = []
        self._behind_pins: set[Value] = set()

    @property
    def held_bytes(self) -> int:
        """The size of the large values that the log holds. The code may hold some of them too, and views share."""
        self._count()
        return self._bytes + self.recall.held_bytes

    def is_repeat(self, record: PassRecord) -> bool:
        """Say whether a pass may lack its tensors because an earlier one from its place had the same outcome."""
        return self.is_lean and record in self._repeats

    def tidy(self) -> None:
        """Let go of what is due. Call it between ops, where every step of the log has its outputs."""
        self._count()
        if self.is_lean or self._bytes > BUDGET or self._device_bytes > DEVICE_BUDGET:
            self._sort()

    def after_pass(self, record: PassRecord) -> None:
        """Decide whether a pass that has ended keeps its anchors. Its `gradients.of_sources` must be complete."""
        if self._firsts.setdefault(_outcome(record), record) is not record:
            self._repeats.add(record)
        elif len(self._firsts) <= _MOST_KEPT_PASSES or record.gradients.raised:
            self._to_pin.append(record)
        self.tidy()
        if self.is_lean:
            sources = set(record.sources)
            self._let_go([value for value in self._weights if _is_outdated(value, sources)])
            self._trim_waiting()
            self._return_memory(_FREED_BY_A_PASS)

    def before_overwriting(self, values: Iterable[Value]) -> None:
        """Let go of those values that are not worth a copy. The backend then copies the ones that are not `is_gone`."""
        self.tidy()
        if self.is_lean:
            self._let_go([value for value in values if value in self._weights and not _is_first_weight(value)])

    def let_go_of_everything(self) -> int:
        """Turn lean and drop the anchors too, for when memory has run out. Returns how many bytes that let go."""
        before = self.held_bytes
        self.recall.forget()
        self._sort()
        held = (*self._waiting, *self._weights, *self._pinned)
        self._let_go([value for value in held if not _is_first_weight(value) and not _is_current_weight(value)])
        return before - self.held_bytes

    def _count(self) -> None:
        """Add the large values of the new steps to those that are held."""
        steps, holds = self.log.steps, self._holds
        for step in steps[self._counted :]:
            for value in step.outputs:
                if (size := holds.size_of(value)) > SMALL and not _is_first_weight(value):
                    self._unsorted[value] = size
                    self._bytes += size
                    self._device_bytes += size if holds.is_on_device(value) else 0
        self._counted = len(steps)

    def _sort(self) -> None:
        """Go through the new values: let go of those that can be computed again, and have the anchors wait."""
        self.is_lean = True
        steps, self._sorted = self.log.steps[self._sorted : self._counted], self._counted
        self._holds.loosen(steps)
        passing = []
        for value, size in list(self._unsorted.items()):
            if value.step.role in (Role.GRADIENT, Role.EXIT) or not self.recall.is_anchor(value):
                passing.append(value)
            elif value.holder is not None:
                self._weights[value] = self._unsorted.pop(value)
            else:
                self._waiting[value] = self._unsorted.pop(value)
                self._waiting_bytes += size
                self._recent_sizes.append(size)
        self._let_go(passing)
        while self._to_pin:
            self._pin(self._to_pin.pop())
        if not self.repeats_passes:
            self._trim_waiting()

    def _pin(self, record: PassRecord) -> None:
        """Keep for good the anchors from which a pass's forward values can be computed."""
        for value in ancestry(record.roots, self._behind_pins, lambda step: step.role is Role.STOP):
            if value in self._waiting or value in self._weights:
                self._pinned[value] = self._take(value)
            elif value.is_gone and self.recall.is_anchor(value) and self._holds.take_back(value):
                value.is_gone, self._pinned[value] = False, self._holds.size_of(value)
                self._bytes += self._pinned[value]

    def _trim_waiting(self) -> None:
        """Let go of the oldest anchors, as far as those that wait are too many."""
        if self._waiting_bytes <= WAITING or self._keeps_anchors:
            return
        excess = self._waiting_bytes - max(WAITING, _FEWEST_WAITING * max(self._recent_sizes))
        oldest = []
        for value, size in self._waiting.items():
            if excess <= 0:
                break
            oldest.append(value)
            excess -= size
        self._let_go(oldest)

    def _take(self, value: Value) -> int:
        """Take a value out of the group that has it, and give its size."""
        self._waiting_bytes -= self._waiting.get(value, 0)
        return sum(group.pop(value, 0) for group in (self._unsorted, self._waiting, self._weights, self._pinned))

    def _let_go(self, values: list[Value]) -> None:
        """Have the backend measure and drop the values. Weights and gradients leave a sample, for `movement`."""
        if not values:
            return
        results = self.log.passes[-1].results if self.log.passes else ()
        if sampled := [v for v in values if v.holder is not None or (v.step.during is not None and v in results)]:
            self.samples.update(zip(sampled, self._holds.sample(sampled), strict=True))
        self._holds.let_go(values)
        for value in values:
            value.is_gone = True
            size = self._take(value)
            self._bytes -= size
            self._freed += size
        self._return_memory(_FREED_AT_A_TIME)

    def _return_memory(self, after: int) -> None:
        """Give the system its free pages back, if more than so many bytes were let go since the last time."""
        if self._freed > after:
            self._freed = 0
            return_free_memory()


def _outcome(record: PassRecord) -> object:
    """Sum up a pass: its place, and which sources got no gradient, zeros, or one that is not finite."""
    states = (
        (holder if holder.is_variable else position, stats and (stats.is_zero, stats.is_finite))
        for position, (holder, stats) in enumerate(record.gradients.of_sources.items())
    )
    return record.stack, frozenset(states), bool(record.gradients.raised)


def _is_first_weight(value: Value) -> bool:
    """Say whether it is a variable's first value: the model itself, and later the copy that puts it back."""
    return value.holder is not None and value.holder.is_variable and value.holder.versions[0] is value


def _is_current_weight(value: Value) -> bool:
    """Say whether it is a variable's latest value, which the model holds anyway."""
    return value.holder is not None and value.holder.is_variable and value.holder.versions[-1] is value


def _is_outdated(value: Value, sources: set[Holder]) -> bool:
    """Say whether a source's value has been replaced: by a newer version, or by a tensor of the latest pass."""
    holder = value.holder
    assert holder is not None
    return holder.versions[-1] is not value or not (holder.is_variable or holder in sources)
