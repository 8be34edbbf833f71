"""Statistics agree with plain NumPy, and need no temporary of a tensor's size."""

import math
import tracemalloc

import numpy as np
import pytest

from gradviz.trace.stats import HISTOGRAM_BINS, MOST_BAD_ROWS, Stats

LAYOUTS = {
    "plain": lambda array: array,
    "transposed": lambda array: array.T,
    "strided": lambda array: array[:, ::2],
    "broadcast": lambda array: np.broadcast_to(array[-1], array.shape),
}


def first(mask):
    return tuple(np.argwhere(mask)[0]) if mask.any() else None


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "complex64"])
@pytest.mark.parametrize("shape", [(20, 30), (20, 9001)])
def test_details_and_norm_are_those_of_numpy(shape, dtype, layout):
    array = (np.random.default_rng(0).standard_normal(shape) * 100).astype(dtype)
    array[13, 4] = 0
    array = LAYOUTS[layout](array)
    assert Stats.of(array).norm == pytest.approx(np.linalg.norm(array.astype(complex)), rel=1e-4)
    if dtype != "int32":
        array = array.copy("K")
        array[5:, -2], array[7, 0], array[14, 2] = np.inf, -np.inf, np.nan
        assert math.isinf(Stats.of(array[:14]).norm) and Stats.of(array).has_nan

    details = Stats.of(array).details
    values = (np.abs(array) if dtype == "complex64" else array).astype(float)
    bad = ~np.isfinite(values)
    finite, rows = values[~bad], np.flatnonzero(bad.any(axis=1)).tolist()
    assert (details.nans, details.infs) == (np.isnan(values).sum(), np.isinf(values).sum())
    assert (details.zeros, details.negatives) == ((values == 0).sum(), (values < 0).sum())
    assert (details.minimum, details.maximum) == (finite.min(), finite.max())
    assert details.mean == pytest.approx(finite.mean())
    assert details.first_bad == first(bad)
    assert (details.first_zero, details.first_negative) == (first(values == 0), first(values < 0))
    assert (list(details.bad_rows), details.bad_row_count) == (rows[:MOST_BAD_ROWS], len(rows))
    if dtype == "float64":  # no element lies on the edge of a bin
        assert list(details.histogram) == np.histogram(finite, HISTOGRAM_BINS)[0].tolist()


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 0), ("float32", 1e-30), ("float32", 1e37), ("float64", 1e-200), ("float64", 1e200)]
)
def test_a_large_norm_is_right_where_its_squares_leave_the_dtype(dtype, scale):
    assert Stats.of(np.full(250_000, scale, dtype)).norm == pytest.approx(500 * scale, rel=1e-6, abs=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "filling"), [("float32", 0), ("float32", np.nan), ("float16", 3)])
def test_no_temporary_is_as_large_as_the_tensor(dtype, filling, layout):
    array = np.full((2000, 2000), filling, dtype)
    array[0, :4] = 1e-30, 0, 2e-30, 0
    array = LAYOUTS[layout](array)
    tracemalloc.start()
    try:
        assert Stats.of(array).details.examined == array.size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3e6
