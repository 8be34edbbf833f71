"""What all rules share: the trace, the parameters' states, each pass's flow, and the findings so far."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from gradviz.diagnose import dead_units
from gradviz.diagnose.flow import Flow
from gradviz.diagnose.policy import Policy
from gradviz.diagnose.results import Finding, Kind, Parameter, Severity, State, Wording, state_of
from gradviz.diagnose.training import TrainingStep, trainings
from gradviz.trace.losses import Loss, losses_in
from gradviz.trace.model import BackwardPass, Comparison, Node, Trace, Weight
from gradviz.trace.source import Source
from gradviz.trace.stats import Stats
from gradviz.trace.tail import Tail

_MOST_TELLING_FIRST = (State.NONFINITE, State.FLOWING, State.UNKNOWN, State.ZERO, State.NONE)
Site = tuple[str, int, str]


def site(node: Node) -> Site:
    """The op's file, line and name. Ops with one site are repeats, as in a loop, and get one finding."""
    return (*line_of(node), node.op)


def line_of(node: Node) -> tuple[str, int]:
    """The file and line of the user's code that ran the op."""
    source = node.stack.source
    return (source.file, source.line) if source is not None else ("", 0)


class Case:
    """One diagnosis in progress."""

    def __init__(self, trace: Trace, policy: Policy) -> None:
        self.trace = trace
        self.policy = policy
        self.found: list[Finding] = []
        self.explained: set[str] = set()  # exceptions that a finding already accounts for
        self.covered: set[int] = set()  # nodes that a finding already accounts for
        self.died: dict[str, list[int]] = {}  # for a parameter that flowed at first, the passes since
        self._flows: dict[int, Flow] = {}
        self.asking: dict[str, list[int]] = {}  # by parameter: the passes that ask for it
        for number, backward in enumerate(trace.passes):
            for name in backward.requested:
                self.asking.setdefault(name, []).append(number)
        self.requested = set(self.asking)
        weights = [w for w in trace.weights.values() if w.trainable or w.named or w.name in self.requested]
        self.by_pass = tuple({w.name: _in_pass(w, backward) for w in weights} for backward in trace.passes)
        if not trace.has_values:  # the norms are those of stand-in data
            self.by_pass = tuple({n: replace(p, norm=None) for n, p in states.items()} for states in self.by_pass)
        self.parameters = {w.name: replace(self._overall(w), change=trace.changes.get(w.name)) for w in weights}
        self._tails: dict[int, Tail] = {}
        self._losses: dict[int, list[Loss]] = {}

    def flow(self, number: int) -> Flow:
        """The graph of the backward pass with this position in `trace.passes`."""
        if number not in self._flows:
            self._flows[number] = Flow(self.trace, self.trace.passes[number])
        return self._flows[number]

    def tail(self, number: int) -> Tail:
        """The ops between the model and the loss of the pass with this position."""
        if number not in self._tails:
            self._tails[number] = Tail(self.trace, self.trace.passes[number])
        return self._tails[number]

    def losses(self, number: int) -> list[Loss]:
        """Where predictions meet their targets in the pass with this position."""
        if number not in self._losses:
            self._losses[number] = losses_in(self.tail(number))
        return self._losses[number]

    def repeats_of(self, number: int) -> list[int]:
        """This one of the `distinct_passes`, and the later ones from its place."""
        return self._passes_by_place[number]

    @cached_property
    def _passes_by_place(self) -> dict[int, list[int]]:
        """Two calls from one place need not share their `Stack` object, so the frames are compared."""
        found: dict[object, list[int]] = {}
        for number, backward in enumerate(self.trace.passes):
            place = tuple((frame, frame._span) for frame in backward.stack.running)
            found.setdefault((place, backward.requested), []).append(number)
        return {numbers[0]: numbers for numbers in found.values()}

    @cached_property
    def first_bad_gradient(self) -> float:
        """The index of the first node that ran after a NaN or Inf gradient was taken or applied. Inf if none did."""
        trace = self.trace
        pairs = zip(trace.passes, self.by_pass, strict=True)
        ends = [each.end for each, states in pairs if any(p.state is State.NONFINITE for p in states.values())]
        applied = (trace.tensors[tensor] for update in trace.updates for tensor in update.tensors)
        ends += [tensor.producer + 1 for tensor in applied if tensor.value is not None and not tensor.value.is_finite]
        return min(ends, default=math.inf)

    @cached_property
    def updated(self) -> set[str]:
        """The parameters that some update names."""
        return {name for update in self.trace.updates for name in update.parameters}

    @cached_property
    def distinct_passes(self) -> list[int]:
        """The first pass from each place in the code. A loop's later passes would only repeat its findings."""
        return list(self._passes_by_place)

    @cached_property
    def tensors_of(self) -> dict[str, list[int]]:
        """For each parameter, the tensors that hold its values over the run."""
        tensors: dict[str, list[int]] = {name: [] for name in self.trace.weights}
        for position, tensor in enumerate(self.trace.tensors):
            if tensor.parameter in tensors:
                tensors[tensor.parameter].append(position)
        return tensors

    @cached_property
    def trainings(self) -> list[list[TrainingStep]]:
        """The training steps of each loss."""
        return trainings(self.trace)

    def withdraw(self, findings: Sequence[Finding]) -> None:
        """Take back findings that turn out to follow from another cause."""
        self.found[:] = [each for each in self.found if each not in findings]

    def must_flow(self, name: str) -> bool:
        """Whether lacking a gradient is a fault: a pass or `wrt` asks for one, and no flag was to freeze it."""
        weight = self.trace.weights[name]
        return (name in self.requested or weight.named) and weight.idle_flag is None

    def in_order(self, names: Iterable[str]) -> tuple[str, ...]:
        """Sort parameters as the report lists them."""
        chosen = set(names)
        return tuple(name for name in self.trace.weights if name in chosen)

    def covered_sites(self) -> set[Site]:
        """The sites of the ops that have a finding so far."""
        return {site(self.trace.nodes[index]) for index in self.covered}

    def trainable_behind(self, node: Node) -> set[str]:
        """The trainable parameters that the op's inputs depend on, whether or not a pass came through it."""
        names = Flow(self.trace, BackwardPass((), None)).parameters_behind(node.inputs)
        return {name for name in names if self.trace.weights[name].trainable}

    def finding(
        self,
        kind: Kind,
        severity: Severity,
        nodes: Sequence[Node],
        parameters: Iterable[str],
        wording: Wording,
        *,
        source: Source | None = None,
        path: Iterable[int] = (),
        number: int | None = None,
        stops: Iterable[Node] = (),
    ) -> Finding:
        """Make a finding, and mark its nodes as covered, so that later rules leave them out.

        Args:
            nodes: The op at fault, and then the ops that repeat the fault. May be empty.
            source: The line to show, where that is not the first node's.
            path: The indices of the nodes to highlight in the picture.
            number: The position of the pass that shows the fault best.
            stops: The ops whose stops, all together, end a leak.
        """
        node = nodes[0] if nodes else None
        self.covered.update(each.index for each in nodes)
        return Finding(
            kind,
            severity,
            node.id if node else None,
            source or (node.stack.source if node else None),
            self.in_order(parameters),
            wording.message,
            wording.fix,
            _title=wording.title,
            _path=tuple(sorted(set(path))),
            _pass=number,
            _repeats=tuple(dict.fromkeys(each.index for each in nodes[1:] if each is not node)),
            _stops=tuple(dict.fromkeys(each.index for each in stops)),
        )

    def _overall(self, weight: Weight) -> Parameter:
        """The parameter's state over the whole run: the most telling one among the passes that ask for it."""
        for found in self.trace.disagreements:  # the verdict is about the code as the user runs it
            if found.comparison is Comparison.COMPILED and weight.name in found.gradients:
                return _parameter(weight, found.gradients[weight.name])
        owners = [self.by_pass[number][weight.name] for number in self.asking.get(weight.name, ())]
        candidates = owners or [states[weight.name] for states in self.by_pass]
        if self.trace.failure is not None and not owners and all(c.state is State.NONE for c in candidates):
            candidates = []  # the exception may have come before its turn
        unknown = Parameter(State.UNKNOWN, None, weight.shape, weight.dtype)
        best = min(candidates, key=lambda each: _MOST_TELLING_FIRST.index(each.state), default=unknown)
        return owners[-1] if best.state is State.FLOWING and owners and self._has_died(weight.name) else best

    def _has_died(self, name: str) -> bool:
        """Say whether an update has left the parameter behind dead units, and if so note that in `died`."""
        asking = reversed(self.asking[name])
        since = list(takewhile(lambda number: self.by_pass[number][name].state is State.ZERO, asking))[::-1]
        if not since or not any(update.passes <= since[0] for update in self.trace.updates[:1]):
            return False
        if dead_units.have_died(self.flow(since[0]), self.tensors_of[name], len(since)):
            self.died[name] = since
        return name in self.died


def _in_pass(weight: Weight, backward: BackwardPass) -> Parameter:
    if weight.name in backward.unknown:
        return Parameter(State.UNKNOWN, None, weight.shape, weight.dtype)
    # A scale that gradviz put on the loss, to be like the real step, is not part of the user's gradient.
    scale = 1.0 if backward.by_user else backward.loss_scale or 1.0
    return _parameter(weight, backward.gradients.get(weight.name), scale)


def _parameter(weight: Weight, gradient: Stats | None, scale: float = 1.0) -> Parameter:
    norm = None if gradient is None else gradient.norm / scale
    return Parameter(state_of(gradient), norm, weight.shape, weight.dtype)
