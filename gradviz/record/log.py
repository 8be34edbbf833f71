"""The live record of a run: the trace's counterpart that still holds the framework's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Generic

from typing_extensions import TypeVar

from gradviz.record.data import DataNames, Datum
from gradviz.record.source.frames import Stacks
from gradviz.trace.model import FailureKind, Link, Scope, Weight
from gradviz.trace.roles import Role, TrainingMode
from gradviz.trace.source import Stack
from gradviz.trace.stats import Array, Stats

# A backend names its two types, as in `Value[Live, Call | None]`. The core leaves them open.
L = TypeVar("L", default=Any)  # what holds a value's elements
C = TypeVar("C", default=Any)  # what is needed to run or differentiate an op again, or None

_DATA = (Role.INPUT, Role.CONSTANT)
OWN_TAPE = 0  # stands for a tape around the whole run, on which gradviz takes its own pass


@dataclass(slots=True, eq=False)
class Value(Generic[L, C]):
    """One output of a step."""

    step: Step[L, C]
    live: L
    derived: bool  # depends on a variable or a watched tensor
    holder: Holder[L, C] | None = None
    on_host: bool = False  # NumPy's or Python's copy of `live`
    index: int = -1  # in the trace
    is_gone: bool = False  # its elements were let go, and `live` has only its shape, dtype and statistics


@dataclass(slots=True, eq=False)
class Step(Generic[L, C]):
    """One op that ran, or a leaf. It becomes a node of the trace."""

    op: str
    role: Role
    inputs: list[Value[L, C]]
    stack: Stack
    scope: Scope | None
    tapes: frozenset[int]
    position: int  # in the log
    id: str  # its op, place and occurrence, which survive a rerun
    outputs: list[Value[L, C]] = field(default_factory=list)
    call: C = None  # type: ignore[assignment]
    label: str = ""
    link: Link | None = None
    origin: object = None  # the Python object that a constant was made from
    rule: Step[L, C] | None = None
    during: PassRecord[L, C] | None = None  # the backward pass that ran it
    derivative_of: Step[L, C] | None = None
    in_place: bool = False
    index: int = -1  # in the trace
    datum: Datum | None = None  # for a leaf that may be data, and for its copies


@dataclass(slots=True, eq=False)
class Holder(Generic[L, C]):
    """A variable, or a plain tensor that gradients are asked for."""

    live: Any
    is_variable: bool
    versions: list[Value[L, C]] = field(default_factory=list)
    weight: Weight | None = None  # set for those that count as parameters
    is_source: bool = False  # of some backward pass so far

    @property
    def needs_gradient(self) -> bool:
        """Whether it is a parameter that a loss should reach."""
        return self.weight is not None and (self.weight.trainable or self.weight.named)


@dataclass(frozen=True, slots=True)
class Raised(Generic[L, C]):
    """An exception, with the step whose op or derivative raised it."""

    kind: FailureKind
    error: BaseException
    step: Step[L, C] | None
    hint: str = ""


@dataclass(slots=True, eq=False)
class Gradients(Generic[L, C]):
    """What one differentiation showed."""

    of_sources: dict[Holder[L, C], Stats | None] = field(default_factory=dict)
    arrived: dict[Value[L, C], Stats] = field(default_factory=dict)
    left: dict[tuple[Step[L, C], int], Stats | None] = field(default_factory=dict)
    raised: list[Raised[L, C]] = field(default_factory=list)
    undecided: list[Step[L, C]] = field(default_factory=list)  # whose derivative raised in gradviz's second look
    shows_cuts: bool = False  # it already has what arrives at each cut

    def credit_sources(self, also_used: Iterable[Value[L, C]]) -> None:
        """Note each source's gradient as having arrived at each of its versions that the pass went through."""
        given = {holder: stats for holder, stats in self.of_sources.items() if stats is not None}
        # Zeros may stand in for no gradient. Anything else came through a source's only version.
        sure = [holder for holder, stats in given.items() if len(holder.versions) == 1 and not stats.is_zero]
        used = {*also_used, *(holder.versions[0] for holder in sure)}
        if len(sure) < len(given):
            used.update([step.inputs[slot] for step, slot in self.left])
        for holder, stats in given.items():
            self.arrived.update((value, stats) for value in holder.versions if value in used)

    def fill_in(self, second_look: Gradients[L, C]) -> None:
        """Add what a pass with more sources saw, where this one saw nothing."""
        self.of_sources = second_look.of_sources | self.of_sources
        self.arrived = second_look.arrived | self.arrived
        self.left = second_look.left | self.left
        self.undecided += [raised.step for raised in second_look.raised if raised.step is not None]


@dataclass(slots=True, eq=False)
class PassRecord(Generic[L, C]):
    """One backward pass: from its roots, such as a loss, to its sources."""

    roots: list[Value[L, C]]
    sources: list[Holder[L, C]]
    stack: Stack
    tape: int
    end: int  # the log's length when it began
    seeds: list[Any] | None = None  # the gradients that it started from; None for ones
    by_user: bool = True
    forward_mode: bool = False
    is_functional: bool = False  # it differentiates by its sources whether or not they require a gradient
    projected: bool = False
    zeros_for_none: bool = False
    applied: bool = False  # an update used its result
    results: list[Value[L, C] | None] = field(default_factory=list)
    names: dict[str, object] = field(default_factory=dict)  # the user's local names at the time
    gradients: Gradients[L, C] = field(default_factory=Gradients)
    samples: dict[Holder[L, C], Array | None] = field(default_factory=dict)  # of gradients that `results` lacks
    was_cleared: bool = False  # from a `.grad`, before the next pass
    dropped: list[Value[L, C]] = field(default_factory=list)  # as in `BackwardPass`, like the next
    is_wasted: bool = False


@dataclass(frozen=True, slots=True)
class Pace:
    """What decides whether an optimizer means to move anything just now. The fields are as in the trace."""

    rate: float | None = None
    is_scheduled: bool = False
    accumulates: bool = False


@dataclass(slots=True, eq=False)
class OptimizerRecord(Generic[L, C]):
    """An optimizer, as it was before its first update."""

    bad_state: list[tuple[str, Holder[L, C] | None, bool]]  # each slot's name, its parameter, and whether it has NaN
    epsilon: float | None
    holders: list[Holder[L, C]] = field(default_factory=list)  # its parameters, if it keeps a list of its own
    pace: Pace = Pace()  # at its latest update


@dataclass(frozen=True, slots=True)
class UpdateRecord(Generic[L, C]):
    """One change of weights, by an optimizer or by hand."""

    holders: list[Holder[L, C]]
    stack: Stack
    values: list[Value[L, C]]
    optimizer: OptimizerRecord[L, C] | None = None
    passes: int = 0  # how many the log had by then
    rate: float | None = None
    contents: Mapping[Holder[L, C], Sequence[PassRecord[L, C]]] = field(default_factory=dict)  # of each `.grad`


class Log(Generic[L, C]):
    def __init__(self, stacks: Stacks, tensor_of: Callable[[L], object] | None = None) -> None:
        """`tensor_of` gives the object that the code sees for a value. Without it, no data is named while it runs."""
        self.steps: list[Step[L, C]] = []
        self.holders: list[Holder[L, C]] = []
        self.passes: list[PassRecord[L, C]] = []
        self.updates: list[UpdateRecord[L, C]] = []
        self.raised: list[Raised[L, C]] = []  # by forward ops, also where the code caught it
        self.scaled_losses: dict[
            Value[L, C], tuple[Value[L, C], float]
        ] = {}  # to the loss before scaling, and the factor
        self.switched_off: list[tuple[Value[L, C], TrainingMode]] = []  # a layer's result, and what it left out
        self.scope: Scope | None = None
        self.tensor_of = tensor_of
        self._stacks = stacks
        self._data_names = None if tensor_of is None else DataNames(stacks, tensor_of)
        self._counters: dict[str, Iterator[str]] = {}  # by op and place
        self._ids: dict[tuple[str, Stack], Iterator[str]] = {}

    def add(
        self, op: str, role: Role, inputs: list[Value[L, C]], stack: Stack, tapes: frozenset[int] = frozenset()
    ) -> Step[L, C]:
        ids = self._ids.get((op, stack))
        if ids is None:
            prefix = f"{op}-{self._stacks.fingerprint(stack):06x}-"
            ids = self._ids[op, stack] = self._counters.setdefault(prefix, map(prefix.__add__, map(str, count())))
        step = Step(op, role, inputs, stack, self.scope, tapes, len(self.steps), next(ids), [])
        self.steps.append(step)
        if not inputs and role in _DATA:
            step.datum = Datum(stack)
        for value in inputs:
            datum = value.step.datum
            if datum is not None and datum.looks_left and self._data_names is not None:
                is_copy = self._data_names.look_for(datum, value.live, value.step.origin, role)
                step.datum = datum if is_copy and len(inputs) == 1 else None
        return step

    def add_update(
        self,
        holders: list[Holder[L, C]],
        stack: Stack,
        values: list[Value[L, C]],
        optimizer: OptimizerRecord[L, C] | None = None,
        contents: Mapping[Holder[L, C], Sequence[PassRecord[L, C]]] | None = None,
    ) -> None:
        rate = None if optimizer is None else optimizer.pace.rate
        self.updates.append(UpdateRecord(holders, stack, values, optimizer, len(self.passes), rate, contents or {}))

    def free(self) -> None:
        """Drop the tensors now, since a user's tape may still point at steps.

        It also breaks the cycles among the rest.
        """
        for step in self.steps:
            for value in step.outputs:
                value.live = None  # type: ignore[assignment]
            step.call = None  # type: ignore[assignment]
            step.origin = step.rule = None
            step.inputs.clear()
            step.outputs.clear()
        for record in self.passes:
            record.seeds, record.names, record.gradients, record.samples = None, {}, Gradients(), {}
        for holder in self.holders:
            holder.live, holder.versions = None, []
        self.steps = []
        self.raised.clear()


def ancestry(
    values: Iterable[Value[L, C]],
    seen: set[Value[L, C]] | None = None,
    ends_at: Callable[[Step[L, C]], bool] | None = None,
) -> Iterator[Value[L, C]]:
    """The values and all that they were computed from, each once. Those in `seen` are not entered."""
    seen = set() if seen is None else seen
    todo = list(values)
    while todo:
        value = todo.pop()
        if value not in seen:
            seen.add(value)
            yield value
            if value.step.role is not Role.SHAPE and not (ends_at and ends_at(value.step)):
                todo.extend(value.step.inputs)
