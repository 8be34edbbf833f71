"""Parameters that get no gradient, and layers that have died."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gradviz.record.readings import Reading
from gradviz.trace.model import layer_of

IDLE_SAMPLES = 5  # a healthy model may leave a parameter out now and then, such as a rarely chosen expert
_VANISHED = 1e-10  # of the parameter's largest gradient: less than the rounding noise of one that has converged
_CONVERGED = 1e-4  # of the first loss


@dataclass(slots=True)
class Idle:
    """The parameters that have been idle for too long, by the kind of their idleness."""

    without_gradient: list[str] = field(default_factory=list)
    with_zeros: list[str] = field(default_factory=list)
    dead_layers: dict[str, int] = field(default_factory=dict)  # with the first step at which each was seen dead


class Idleness:
    """Follows each parameter's gradient. A layer is dead if it had one, and now gets zeros or next to that."""

    def __init__(self) -> None:
        self._largest: dict[str, float] = {}  # by parameter: its largest gradient
        self._samples: Counter[str] = Counter()  # in a row in which it was idle
        self._since: dict[str, int] = {}  # the step of the first of those
        self._trained_in: dict[str, object] = {}  # the loop in which it last had a gradient
        self._first_loss: float | None = None

    def note(self, step: int, reading: Reading, loop: object) -> Idle:
        """Take the next sampled step, of this training loop. What an earlier loop has trained may rest in it."""
        self._follow(step, reading, loop)
        layers: dict[str, list[str]] = defaultdict(list)  # their parameters that have a gradient, if only of zeros
        idle = Idle()
        for name, norm in reading.norms.items():
            if norm is not None:
                layers[layer_of(name)].append(name)
            elif self._is_idle(name):
                idle.without_gradient.append(name)
        for layer, names in layers.items():
            if all(map(self._is_idle, names)) and any(self._largest[name] for name in names):
                idle.dead_layers[layer] = max(self._since[name] for name in names)
        for names in layers.values():
            zeros = [name for name in names if self._is_idle(name) and reading.norms[name] == 0]
            # Where a weight learns and its bias does not, the loss ignores a shift, as a critic's or a ranking's does.
            if len(names) == 2 and not all(map(self._is_idle, names)):
                continue
            # Behind a dead layer the next one's weight gets zeros too, which is no fault of its own.
            idle.with_zeros += [name for name in zeros if not (idle.dead_layers and self._largest[name])]
        return idle

    def _follow(self, step: int, reading: Reading, loop: object) -> None:
        """Count for each parameter the samples in a row in which it was idle."""
        has_converged = self._has_converged(reading.loss)
        for name, norm in reading.norms.items():
            largest = self._largest[name] = max(self._largest.get(name, 0.0), norm or 0.0)
            if norm is not None and (norm > _VANISHED * largest or (largest and has_converged)):
                self._samples[name], self._trained_in[name] = 0, loop
            elif not norm and self._trained_in.get(name, loop) != loop:  # left out: in JAX and Paddle that gives zeros
                self._samples[name] = 0
            else:
                self._since[name] = self._since[name] if self._samples[name] else step
                self._samples[name] += 1

    def _is_idle(self, name: str) -> bool:
        return self._samples[name] >= IDLE_SAMPLES

    def _has_converged(self, loss: float | None) -> bool:
        """Say whether the loss has all but reached 0, where no gradient is left to want."""
        if loss is None:
            return False
        if self._first_loss is None:
            self._first_loss = loss
        return abs(loss) <= _CONVERGED * abs(self._first_loss)
