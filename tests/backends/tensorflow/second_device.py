"""A second logical device, taken for an accelerator. Each read of one of its tensors would be a transfer and a wait.

`test_devices.py` runs this file in a process of its own, since devices are set before TensorFlow starts.
"""

import gc
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.cases import alarms
from support.on_tensorflow import assert_norms, data, only_alarm, plain_gradients, small_model, weights

import gradviz
from gradviz.backends.tensorflow import devices, internals
from gradviz.backends.tensorflow.measure import Meter
from gradviz.record import device_meter

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

ACCELERATOR = "CPU:1"


def is_on_host(tensor):
    return not tensor.backing_device.endswith(ACCELERATOR)


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """Puts the test on the accelerator, and lists the bytes of each read from it."""
    sizes, view_of = [], internals.view_of

    def counted(tensor):
        array = view_of(tensor)
        if not is_on_host(tensor) and tensor.dtype != tf.int32:  # a GPU keeps these on the host
            sizes.append(np.asarray(array).nbytes)
        return array

    monkeypatch.setattr(devices, "is_on_host", is_on_host)
    monkeypatch.setattr(internals, "view_of", counted)
    with tf.device(ACCELERATOR):
        yield sizes


def training_step(model, x, optimizer=keras.optimizers.SGD):
    optimizer = optimizer()

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    step()
    return step


def wide_model():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.layers.Dense(256, "tanh") for _ in range(12)])


def large_on_device():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is internals.EagerTensor)
    return {each._id for each in tensors if not is_on_host(each) and each.shape.num_elements() > 512}


FILLINGS = {
    "ordinary": ("float32", 1.0, None),
    "double": ("float64", 1.0, None),
    "zeros": ("float32", 0.0, None),
    "NaN": ("float32", 1.0, np.nan),
    "Inf": ("float32", 1.0, -np.inf),
    "NaN among zeros": ("float32", 0.0, np.nan),
    "tiny": ("float32", 1e-30, None),
    "one tiny among zeros": ("float32", 0.0, 1e-37),
    "huge": ("float32", 5e37, None),
    "tiny double": ("float64", 1e-250, None),
    "huge double": ("float64", 1e250, None),
    "half whose squares overflow": ("float16", 1e4, None),
    "subnormal half": ("float16", 1e-6, None),
    "half with Inf": ("float16", 1.0, np.inf),
    "huge bfloat16": ("bfloat16", 1e30, None),
    "bfloat16 with NaN": ("bfloat16", 1.0, np.nan),
    "complex": ("complex64", 1 + 2j, None),
    "tiny complex": ("complex128", 1e-200j, None),
    "complex with NaN": ("complex64", 1j, np.nan),
    "integers": ("int32", 1e8, None),
    "huge integers": ("int64", 1e18, None),
    "bytes": ("uint8", 30, None),
    "booleans": ("bool", 1, False),
}


def filled(filling, shape):
    dtype, scale, planted = FILLINGS[filling]
    array = np.array(np.random.default_rng(0).uniform(0.5, 4, shape) * scale).astype(tf.as_dtype(dtype).as_numpy_dtype)
    if planted is not None and array.size:
        array.flat[array.size // 2] = planted
    return array


@pytest.mark.parametrize("device", ["CPU:0", ACCELERATOR])
@pytest.mark.parametrize("shape", [(0, 3), (), (4, 5), (40, 50)])
@pytest.mark.parametrize("filling", FILLINGS)
def test_statistics_are_those_of_numpy(filling, shape, device):
    array = filled(filling, shape)
    with tf.device(device):
        stats = Meter().of_tensor(tf.identity(tf.constant(array)))
    magnitudes = np.abs(array.astype(complex))
    assert stats.shape == shape
    assert stats.norm == pytest.approx(math.hypot(*magnitudes.flat), rel=1e-5, abs=0, nan_ok=True)
    assert (stats.details.nans, stats.details.zeros) == (np.isnan(magnitudes).sum(), (magnitudes == 0).sum())


@pytest.mark.parametrize("device", ["CPU:0", ACCELERATOR])
@pytest.mark.parametrize("filling", FILLINGS)
def test_the_details_of_a_tensor_that_is_let_go_are_those_of_numpy(filling, device, reads, monkeypatch):
    for module in (devices, device_meter):
        monkeypatch.setattr(module, "PIECE", 700)
    array = filled(filling, (40, 50))
    array[30, 7] = 0
    if array.dtype.kind in "fi":
        array[33, 1:4] *= -1
    with tf.device(device):
        stats = Meter().of_tensor(tf.identity(tf.constant(array))).summarise(with_histogram=device == ACCELERATOR)
    values, details = np.abs(array) if array.dtype.kind == "c" else array.astype(float), stats.details
    finite = values[np.isfinite(values)]
    assert (details.zeros, details.negatives) == ((values == 0).sum(), (values < 0).sum())
    firsts = [tuple(np.argwhere(mask)[0]) if mask.any() else None for mask in (values == 0, values < 0)]
    assert [details.first_zero, details.first_negative] == firsts
    expected = finite.min(), finite.max(), (finite / finite.size).sum()
    assert (details.minimum, details.maximum, details.mean) == pytest.approx(expected, rel=1e-5, abs=0)
    if device == ACCELERATOR and filling in ("ordinary", "double", "tiny"):
        assert list(details.histogram) == np.histogram(values, 12)[0].tolist() and sum(reads) < array.nbytes / 10


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("rows", [[], [2], [3, 0, 3, 1, 3], [3, 2, 1, 0, 3]])
def test_slices_are_measured_as_the_dense_gradient(rows, dtype):
    values = tf.cast(data(len(rows), 600), dtype)
    slices = tf.IndexedSlices(values, tf.constant(rows, tf.int64), tf.constant([4, 600]))
    dense = np.zeros((4, 600))
    np.add.at(dense, np.array(rows, int), values.numpy())
    stats = Meter().of_gradient(slices)
    assert stats.shape == (4, 600) and stats.norm == pytest.approx(np.linalg.norm(dense), rel=1e-5)
    assert stats.details.first_negative in (None, *map(tuple, np.argwhere(dense < 0)[:1]))


def test_a_check_fetches_no_large_tensor_and_waits_seldom(reads):
    model, x = wide_model(), data(64, 256)
    step = training_step(model, x)
    before = model.get_weights()
    reads.clear()
    report = gradviz.check(step)
    fetched, waits = sum(reads), len(reads)
    assert report.ok
    assert fetched < sum(each.nbytes for each in before) / 5 and waits < len(report.nodes) / 4
    named = {each.path: each for each in model.trainable_variables}
    assert_norms(report.parameters, plain_gradients(lambda: tf.reduce_mean(model(x) ** 2), named))
    step()
    for (name, variable), old in zip(named.items(), before, strict=True):
        if old.any():
            moved = np.linalg.norm(variable.numpy() - old) / np.linalg.norm(old)
            assert report.parameters[name].change == pytest.approx(moved, rel=1e-3)


def test_an_eager_watched_step_fetches_only_norms_and_flags(reads):
    model = wide_model()
    watched = gradviz.watch(training_step(model, data(64, 256)))
    watched(), watched()
    reads.clear()
    watched()
    assert len(reads) == 2 and max(reads) <= 4 * (len(model.trainable_variables) + 2)


def test_watch_stops_at_a_bad_step():
    w = weights(40, 40)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(x * w**2))
        w.assign_sub(1e-3 * tape.gradient(loss, w))

    watched = gradviz.watch(step)
    watched(tf.ones((40, 40)))
    before = w.numpy()
    with pytest.raises(gradviz.BadStep) as stopped:
        watched(tf.zeros((40, 40)))
    only_alarm(stopped.value.report, "nonfinite_backward", "tf.sqrt")
    np.testing.assert_array_equal(w.numpy(), before)


def test_a_nan_is_located_with_its_evidence():
    w, x = weights(40, 40), np.ones((40, 40), np.float32)
    x[17, 3] = -1
    finding = only_alarm(gradviz.check(lambda: tf.reduce_sum(tf.math.log(x * w**2))), "nonfinite_forward", "log")
    assert "[17, 3]" in finding.message


def test_a_healthy_model_is_verified_in_silence():
    report = gradviz.check(training_step(small_model(keras.layers.Dropout(0.2)), data(4, 4)), verify=True)
    assert not alarms(report), str(report)


def test_a_report_holds_no_device_memory_and_still_toggles():
    model, x = wide_model(), data(64, 256)
    step = tf.function(training_step(model, x, keras.optimizers.Adam))
    before, held = model.get_weights(), large_on_device()
    report = gradviz.check(step)
    assert large_on_device() <= held
    stopped = report.rerun(stop=[next(node.id for node in report.nodes.values() if node.op == "Tanh")])
    assert [each.state for each in stopped.parameters.values()][:3] == ["none", "none", "flowing"]
    assert large_on_device() <= held
    for variable, old in zip(model.weights, before, strict=True):
        assert variable.value.device.endswith(ACCELERATOR)
        np.testing.assert_array_equal(variable.numpy(), old)
