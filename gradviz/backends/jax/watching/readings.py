"""From what the taps sent during a step to the reading of that step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from gradviz.backends.guard import Reading
from gradviz.backends.jax.measure import dtype_name
from gradviz.backends.jax.trees import matching_paths
from gradviz.backends.jax.watching.outlet import Parcel
from gradviz.backends.jax.watching.taps import BAD_LOSS, NORMS, SCALE, Applied, Matrix, Pass
from gradviz.trace.stats import Array, condition_number


def fill_in(reading: Reading, parcels: Sequence[Parcel], wrt: Sequence[str]) -> None:
    """`wrt` holds the paths of the parameters that the user named, if any."""
    passes = [(label, np.asarray(array)) for label, array in parcels if isinstance(label, Pass)]
    passes = [(label, rows.reshape(-1, rows.shape[-1])) for label, rows in passes]
    bad = [(label, rows) for label, rows in passes if rows[:, BAD_LOSS].any() or not np.isfinite(rows[:, NORMS:]).all()]
    reading.has_pass |= bool(passes)
    reading.bad_loss = any(rows[:, BAD_LOSS].any() for _, rows in bad)
    reading.bad_gradient = not all(np.isfinite(rows[:, NORMS:]).all() for _, rows in bad)
    reading.loss_scale = None
    if bad:
        skips = sum(not np.all(array) for label, array in parcels if isinstance(label, Applied))
        if skips >= len({label for label, _ in bad}):
            reading.bad_loss, reading.bad_gradient, reading.loss_scale = False, True, 1.0
        if all(rows[:, SCALE].all() for _, rows in bad):
            reading.loss_scale = min(float(rows[:, SCALE].min()) for _, rows in bad)
    if bad or reading.is_sampled:
        reading.norms = _norms(passes, wrt)
        reading.conditions = _conditions(parcels)


def _norms(passes: Sequence[tuple[Pass, Array]], wrt: Sequence[str]) -> dict[str, float | None]:
    """Of several passes, examples or devices, the largest."""
    labels = dict.fromkeys(label for label, _ in passes)
    owners: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for label in labels:
        for whole, path in label.sources:
            owners[path].add((whole, label.function))
    norms: dict[str, float | None] = {}
    for label, rows in passes:
        largest = np.max(rows[:, NORMS:] / np.where(rows[:, SCALE], rows[:, SCALE], 1.0)[:, None], axis=0)
        for (whole, path), norm in zip(label.sources, largest.tolist(), strict=True):
            name = _name(path, whole, label.function, owners[path])
            norms[name] = float(np.maximum(norm, norms.get(name) or 0.0))
    named = matching_paths(list(norms), wrt)
    return {named[name]: norm for name, norm in norms.items() if name in named} or norms


def _name(path: str, whole: str, function: str, owners: set[tuple[str, str]]) -> str:
    """Two networks' layers may have the same paths. Their pytrees' names tell them apart, or else their losses' do."""
    if len(owners) == 1:
        return path
    is_told_by_tree = Counter(name for name, _ in owners)[whole] == 1
    return f"{whole if is_told_by_tree else function}/{path}"


def _conditions(parcels: Sequence[Parcel]) -> dict[str, tuple[float, str]]:
    worst: dict[str, tuple[float, str]] = {}
    for label, array in parcels:
        if isinstance(label, Matrix) and (condition := condition_number(np.asarray(array))) is not None:
            worst[label.name] = max((condition, dtype_name(array)), worst.get(label.name, (0.0, "")))
    return worst
