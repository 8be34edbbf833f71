"""Turning what the taps send during a training step into its reading."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from gradviz.backends.jax import internals
from gradviz.backends.jax.measure import dtype_name
from gradviz.backends.jax.watching.labels import Accumulates, Applied, Label, Matrix, Norms, Scale, Waits, allows_skip
from gradviz.backends.jax.watching.naming import GradientNames
from gradviz.backends.jax.watching.outlet import Outlet, Sent
from gradviz.backends.jax.watching.taps import BAD_LOSS, LOSS, NORMS, SCALE
from gradviz.backends.jax.watching.weights import Weights
from gradviz.record.readings import Reading
from gradviz.trace.stats import Array, condition_number


class Evidence:
    """What has come out of one step so far. It keeps the reading up to date."""

    def __init__(
        self, reading: Reading, outlet: Outlet, naming: GradientNames, weights: Weights, on_pass: Callable[[], None]
    ) -> None:
        self.reading = reading
        self._outlet = outlet
        self._naming = naming
        self._weights = weights
        self._on_pass = on_pass
        self._sent: list[Sent] = []
        self.chances_to_skip = 0  # how many labels have shown that a bad update would be left out

    def _has(self, kind: type) -> bool:
        """Say whether a label of this class has arrived."""
        return any(isinstance(label, kind) for label, _ in self._sent)

    def is_by_inputs(self, label: Label) -> bool:
        """Say whether this is a pass by the data, as in an attack, which trains nothing."""
        return isinstance(label, Norms) and self._naming.is_by_inputs(label.sources)

    def read(self) -> None:
        """Take in what has arrived since the last call."""
        arrived, origins = self._outlet.take()
        self._naming.meet(origin.label for origin in origins)
        self._naming.meet(label for label, _ in arrived if isinstance(label, Norms))
        origins = [origin for origin in origins if not self.is_by_inputs(origin.label)]
        arrived = [(label, array) for label, array in arrived if not self.is_by_inputs(label)]
        for origin in origins:
            self._weights.meet(origin.weights, self._naming.names(origin.label.sources) if origin.weights else [])
            if type(origin.loss) is internals.ConcreteArray and not self._has(Norms):
                self.reading.loss = float(np.mean(np.asarray(origin.loss).real, dtype=float))
        if arrived:
            self._sent += arrived
            self.chances_to_skip += sum(allows_skip(label) for label, _ in arrived)
            _fill_in(self.reading, self._sent, self._naming)
        if origins or any(isinstance(label, Norms) for label, _ in arrived):
            self._on_pass()

    def close(self) -> None:
        """Complete the reading at the end of the step."""
        self.read()
        reading = self.reading
        if reading.is_sampled or reading.bad_loss or reading.bad_gradient:
            reading.conditions = _conditions(self._sent)
        if reading.only_accumulates or (self._has(Waits) and not any(reading.changes.values())):
            reading.changes = {}
        self._sent = []


def _fill_in(reading: Reading, sent: Sequence[Sent], naming: GradientNames) -> None:
    """Work out the reading anew from all that the step has sent, since a later label can excuse an earlier one."""
    passes = [(label, np.array(array)) for label, array in sent if isinstance(label, Norms)]
    passes = [(label, rows.reshape(-1, rows.shape[-1])) for label, rows in passes]
    for scale in (np.min(np.asarray(array)) for label, array in sent if isinstance(label, Scale)):
        for _, rows in passes:
            rows[:, SCALE] = scale
    bad = [(label, rows) for label, rows in passes if _is_bad(rows)]
    counts = [np.asarray(array) for label, array in sent if isinstance(label, Accumulates)]
    reading.only_accumulates = bool(counts) and all(map(np.all, counts))
    reading.bad_loss = any(rows[:, BAD_LOSS].any() for _, rows in bad)
    reading.bad_gradient = not all(np.isfinite(rows[:, NORMS:]).all() for _, rows in bad)
    reading.loss_scale = None
    if passes:
        reading.loss = float(np.mean(_unscaled(passes[-1][1])[:, LOSS]))
    if bad:
        skips = sum(not np.all(array) for label, array in sent if isinstance(label, Applied))
        if skips >= len({label for label, _ in bad}):  # every bad update was skipped: treat it as a scaler at its floor
            reading.bad_loss = False
            reading.bad_gradient = True
            reading.loss_scale = 1.0
        if all(rows[:, SCALE].all() for _, rows in bad):
            reading.loss_scale = min(float(rows[:, SCALE].min()) for _, rows in bad)
    whole = [(label, rows) for label, rows in passes if rows.shape[1] > NORMS]
    reading.norms = _norms(whole, naming)
    reading.compiled_updates = _rounds_until_bad(whole)


def _is_bad(rows: Array) -> bool:
    return bool(rows[:, BAD_LOSS].any() or not np.isfinite(rows[:, NORMS:]).all())


def _rounds_until_bad(passes: Sequence[tuple[Norms, Array]]) -> int:
    """Count how often the commonest pass has run, up to the first that is bad. A replay must go so far."""
    count = next((number for number, (_, rows) in enumerate(passes, 1) if _is_bad(rows)), len(passes))
    return max(Counter(label for label, _ in passes[:count]).values(), default=1)


def _unscaled(rows: Array) -> Array:
    return rows / np.where(rows[:, SCALE], rows[:, SCALE], 1.0)[:, None]


def _norms(passes: Sequence[tuple[Norms, Array]], naming: GradientNames) -> dict[str, float | None]:
    """Give each gradient's largest norm over the passes, examples and devices."""
    norms: dict[str, float | None] = {}
    for label, rows in passes:
        largest = np.max(_unscaled(rows)[:, NORMS:], axis=0)
        for name, norm in zip(naming.names(label.sources), largest.tolist(), strict=True):
            if name is not None:
                norms[name] = float(np.maximum(norm, norms.get(name) or 0.0))
    return norms


def _conditions(sent: Sequence[Sent]) -> dict[str, tuple[float, str]]:
    worst: dict[str, tuple[float, str]] = {}
    for label, array in sent:
        if isinstance(label, Matrix) and (condition := condition_number(np.asarray(array))) is not None:
            worst[label.name] = max((condition, dtype_name(array)), worst.get(label.name, (0.0, "")))
    return worst
