"""`verify=True`: each derivative against central finite differences, along a few random directions.

Every op is tried by itself, at the values that it had. So the cost does not grow with the number of weights, a
mismatch is already narrowed down to its op, and a stop elsewhere in the graph cannot disturb the comparison.

A dtype does not say how exactly an op computes: accelerators multiply float32 with 10 bits, or with 7. So where the
two slopes differ, the error of the differences is measured, and a longer step is taken if that makes it smaller.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradviz.listing import first_few
from gradviz.trace.model import Comparison, Disagreement, Node, Trace
from gradviz.trace.roles import Role
from gradviz.trace.source import short_place
from gradviz.trace.stats import Array, norm_of, widened

_MOST_DIRECTIONS = 8
_VOTES = 2  # directions that settle it, either way
TRIES_PER_PLACE = 2  # an op in a loop is the same code each time
_STEPS = {8: 1e-6, 4: 2e-3, 2: 5e-2}  # by the width in bytes of the narrowest float
_ROUNDING = {8: 2.3e-16, 4: 1.2e-7, 2: 8e-3}
_TOLERANCE = {8: 2e-3, 4: 2e-2, 2: 0.2}
_DEVICE_TOLERANCE = {8: 1e-6, 4: 1e-2, 2: 0.1}  # accelerators may multiply float32 with 10 bits
_BETWEEN = np.array([-0.71, -0.33, 0.0, 0.41, 0.62])  # shares of a step; uneven, so that no staircase looks straight
_PARABOLA = 1 - _BETWEEN**2
_PARTS = 64  # of an output, whose errors are independent samples
_MASK_SIZE = 1e8
_NEAR_OVERFLOW = 1e30


@dataclass(frozen=True, slots=True)
class Probe:
    """One op, to be run at other inputs. Only its float inputs and outputs appear here."""

    inputs: dict[int, Array]  # by slot
    forward: Callable[[dict[int, Array]], list[Array]]
    backward: Callable[[list[Array]], dict[int, Array | None]]  # the rule, at `inputs`


@dataclass(frozen=True, slots=True)
class _Trial:
    claimed: float
    measured: float
    agrees: bool | None  # None if the differences are too unsure to tell
    roughness: float = 0.0  # their possible error as a share of the slope; infinite if the op did not respond


def nodes_to_verify(trace: Trace) -> Iterator[tuple[Node, list[int]]]:
    """The ops whose derivatives really ran, with the slots that they gave a gradient to."""
    slots: dict[int, set[int]] = {}
    for backward in trace.passes:
        for (index, slot), gradient in backward.left.items():
            if gradient is not None and gradient.is_finite:
                slots.setdefault(index, set()).add(slot)
    tries: Counter[object] = Counter()
    for index in sorted(slots):
        node = trace.nodes[index]
        place = (node.op, node.stack, tuple(trace.tensors[tensor].shape for tensor in node.inputs))
        tries[place] += 1
        if tries[place] <= TRIES_PER_PLACE and node.role not in (Role.READ, Role.STOP, Role.CAST):
            yield node, sorted(slots[index])


def verify(trace: Trace, probe_of: Callable[[Node], Probe | None]) -> None:
    """Add each contradiction to the trace, and what could not be decided to its `unchecked`."""
    undecided: list[Node] = []
    for node, slots in nodes_to_verify(trace):
        try:
            with np.errstate(all="ignore"):
                probe = probe_of(node)
                results = [] if probe is None else [_judge(node, probe, s) for s in slots if s in probe.inputs]
        except Exception:  # a nearby input may be outside the op's domain
            results = [None]
        trace.disagreements += [result for result in results if isinstance(result, Disagreement)][:1]
        if None in results:
            undecided.append(node)
    if undecided:
        named = dict.fromkeys(
            f"`{n.op}`" + (f" ({short_place(n.stack.source)})" if n.stack.source else "") for n in undecided
        )
        trace.unchecked.append(
            f"Finite differences could not decide {first_few(list(named), 3)}: "
            "a kink, a jump or rounding lies within the step."
        )


def _judge(node: Node, probe: Probe, slot: int) -> Disagreement | bool | None:
    """Try one input's derivative. Gives True if it is right, the disagreement if it is wrong, and None if undecided."""
    random = np.random.default_rng(node.index)
    here = probe.forward(probe.inputs)
    value = probe.inputs[slot]
    if not value.size or not all(np.isfinite(array).all() for array in (*here, value)):
        return True  # NaN and Inf have findings of their own
    trials: list[_Trial] = []
    votes: Counter[bool | None] = Counter()
    while len(trials) < _MOST_DIRECTIONS and max(votes[True], votes[False]) < _VOTES:
        weights = [_normal(random, output) for output in here]
        gradient = probe.backward(weights).get(slot)
        if gradient is None or gradient.shape != value.shape:
            return True  # so has a gradient of the wrong shape
        trials.append(_Line(probe, slot, here, weights, gradient, _normal(random, value) * _scale(value)).best_trial())
        votes[trials[-1].agrees] += 1
    if votes[True] == _VOTES:
        return True
    is_step = node.role is Role.CUSTOM and _is_step_function(probe, slot, here, random)
    if votes[False] < _VOTES and not is_step:
        return None
    trial = next((trial for trial in trials if trial.agrees is False), trials[0])
    evidence = (
        f"Along a random direction the rule gives {trial.claimed:.4g} and finite differences {trial.measured:.4g}."
    )
    only_passes_on = len(here) == 1 and here[0].shape == value.shape and np.array_equal(here[0], value)
    is_meant = node.role is Role.CUSTOM and (is_step or only_passes_on)
    return Disagreement(
        Comparison.FINITE_DIFFERENCES, evidence, (node.index,), node.stack, harmless=is_meant, slot=slot
    )


@dataclass(frozen=True, slots=True)
class _Line:
    """An op's weighted outputs, as one of its inputs moves along a direction."""

    probe: Probe
    slot: int
    here: list[Array]  # the outputs before the move
    weights: list[Array]
    gradient: Array  # of the weighted outputs, by the rule
    direction: Array

    def best_trial(self) -> _Trial:
        """Compare the slopes at the dtype's own step, then at those of narrower floats while the result is unsure."""
        width = min(_width(array) for array in (self.probe.inputs[self.slot], *self.here))
        trials = []
        for step in (step for narrower, step in _STEPS.items() if narrower <= width):
            trials.append(trial := self._trial(step, width))
            if trial.roughness <= _TOLERANCE[width]:
                break
        best, longest = min(reversed(trials), key=lambda trial: trial.roughness), trials[-1]
        # A wrong rule is wrong at every step. Rounding may swallow a short one, and leave no roughness to show it.
        return (
            longest if best.agrees is False and math.isclose(longest.claimed, longest.measured, rel_tol=0.25) else best
        )

    def _trial(self, step: float, width: int) -> _Trial:
        ahead, behind = self._moved(step), self._moved(-step)
        high, low = self._rises(ahead), self._rises(behind)
        claimed = _dot(self.gradient, widened(ahead) - widened(behind)) / (2 * step)
        measured = float((high - low).sum()) / (2 * step)
        size, gap = max(abs(claimed), abs(measured)), abs(claimed - measured)
        weighted = sum(norm_of(widened(w) * widened(h)) for w, h in zip(self.weights, self.here, strict=True))
        noise = 8 * _ROUNDING[width] * weighted / step
        if gap <= _TOLERANCE[width] * size + noise:
            return _Trial(claimed, measured, True)
        # Rounding, kinks, jumps and curvature all show as a distance from the chord.
        off = np.array([self._rises(self._moved(at * step)) if at else np.zeros(_PARTS) for at in _BETWEEN])
        off = (off - np.outer(1 + _BETWEEN, high / 2) - np.outer(1 - _BETWEEN, low / 2)) / step
        # Curvature alone is a parabola. It does not disturb a central difference, so it excuses no gap.
        scatter = _rms(off - np.outer(_PARABOLA, _PARABOLA @ off) / (_PARABOLA @ _PARABOLA))
        # The rule rounds too, by a share of its terms, and these may cancel along one direction.
        terms = norm_of(widened(self.gradient) * self.direction)
        slope = norm_of(high - low) / (2 * step)
        # A step across a pole, as near a singular matrix, tells nothing of the slope at its middle.
        is_straight = _rms(off) <= slope / 2
        agrees = None
        if is_straight and gap > _TOLERANCE[width] * max(size, terms) + noise + 4 * _rms(off):
            agrees = False
        elif gap <= _TOLERANCE[width] * size + 1.5 * scatter and scatter <= size / 8:
            agrees = True
        has_responded = slope > 0 and np.isfinite(off).all()
        return _Trial(claimed, measured, agrees, _rms(off) / slope if has_responded else math.inf)

    def _moved(self, distance: float) -> Array:
        """Move the input. It keeps its layout in memory, by which an op such as dropout may deal out its draws."""
        moved = np.array(self.probe.inputs[self.slot])
        moved[...] = moved + distance * self.direction
        return moved

    def _rises(self, moved: Array) -> Array:
        """Compute how far the weighted outputs rise at this input, as a few partial sums."""
        rises = np.zeros(_PARTS)
        outputs = self.probe.forward({**self.probe.inputs, self.slot: moved})
        for weight, output, before in zip(self.weights, outputs, self.here, strict=True):
            terms = np.real(np.conj(widened(weight)) * (widened(output) - widened(before))).ravel()
            rises += np.pad(terms, (0, -terms.size % _PARTS)).reshape(-1, _PARTS).sum(axis=0)
        return rises


def _rms(rows: Array) -> float:
    """Compute the root mean square of the rows' norms."""
    return norm_of(rows) / math.sqrt(len(rows))


def _scale(value: Array) -> Array:
    """How far each element moves: by its own size, and a little by the others'. Those of a mask do not count."""
    sizes = np.abs(widened(value))
    ordinary = sizes[sizes < _MASK_SIZE]
    typical = norm_of(ordinary) / np.sqrt(ordinary.size) if ordinary.size else 0.0
    return np.where(sizes > _NEAR_OVERFLOW, 0.0, sizes + 0.01 * (typical or 100.0))


def _is_step_function(probe: Probe, slot: int, here: Sequence[Array], random: np.random.Generator) -> bool:
    """Say whether the op is flat nearly everywhere, as round is, so that its rule is a straight-through estimator."""
    value = probe.inputs[slot]
    nudge = 1 + _normal(random, value) * _STEPS[_width(value)] / 10
    moved = probe.forward({**probe.inputs, slot: (value * nudge).astype(value.dtype)})
    unchanged = sum(int(np.count_nonzero(a == b)) for a, b in zip(here, moved, strict=True))
    return unchanged >= 0.9 * sum(array.size for array in here)


def compare_devices(node: Node, device: str, there: Sequence[Array], on_cpu: Sequence[Array]) -> Disagreement | None:
    for theirs, ours in zip(there, on_cpu, strict=True):
        with np.errstate(all="ignore"):
            same_places = theirs.shape == ours.shape and np.array_equal(np.isfinite(theirs), np.isfinite(ours))
            gap = norm_of(np.nan_to_num(widened(theirs) - widened(ours))) if same_places else np.inf
        size = norm_of(np.nan_to_num(widened(ours), posinf=0, neginf=0))
        if gap > _DEVICE_TOLERANCE[_width(ours)] * (size + 1e-3):
            evidence = (
                f"On {device} its result has norm {norm_of(theirs):.4g}; on the CPU, "
                f"from the same inputs, {norm_of(ours):.4g}."
            )
            return Disagreement(Comparison.DEVICE, evidence, (node.index,), node.stack)
    return None


def note_no_cpu_kernel(trace: Trace, op: str) -> None:
    sentence = f"`{op}` cannot run on the CPU, so its result on the device was not compared."
    trace.unchecked += [] if sentence in trace.unchecked else [sentence]


def _width(array: Array) -> int:
    return array.dtype.itemsize // (2 if array.dtype.kind == "c" else 1)


def _dot(a: Array, b: Array) -> float:
    return float(np.real(np.vdot(widened(a), widened(b))))


def _normal(random: np.random.Generator, like: Array) -> Array:
    numbers = np.asarray(random.standard_normal(like.shape))
    return np.asarray(numbers + 1j * random.standard_normal(like.shape) if like.dtype.kind == "c" else numbers).astype(
        like.dtype
    )
