"""Memory that runs out under Keras, in compiled code alone, and in gradviz's own work."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.on_tensorflow import data, only_alarm, small_model, weights

import gradviz

HUGE = 2**46  # elements: more bytes than a process can address


class Hungry(keras.layers.Layer):
    """Asks for too much from its second call with real numbers on, so that a training step has been taken."""

    def build(self, _):
        self.calls = self.add_weight((), "zeros", "int32", trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        size = tf.cast(self.calls, tf.int64) * HUGE + 1
        self.calls.assign_add(1)
        return x * tf.reduce_mean(tf.ones([size]))  # hungry


def test_fit_has_one_finding_and_its_weights_back():
    model = small_model(Hungry())
    model.compile("adam", "mse")
    before = model.get_weights()
    report = gradviz.check(lambda: model.fit(data(8, 4), data(8, 1), batch_size=4, verbose=0))
    assert "256 TiB" in only_alarm(report, "out_of_memory", "# hungry").message
    assert all(np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True))


def test_compiled_code_that_alone_is_refused_memory_is_no_mismatch():
    w = weights(4)

    @tf.function
    def loss(size):
        return tf.reduce_sum(w * w) * tf.reduce_mean(tf.random.uniform([1] if tf.executing_eagerly() else size))

    size = tf.constant([2**23, 2**23])
    report = gradviz.check(lambda: loss(size))
    finding = only_alarm(report, "out_of_memory", "tf.random.uniform")
    assert finding.severity == "warning" and "compiled=False" in finding.fix
    assert gradviz.check(lambda: loss(size), compiled=False).ok
    assert not gradviz.check(lambda: loss(size), allow="out_of_memory").ok


@pytest.mark.parametrize(
    ("function", "work"),
    [
        ("gradviz.record.assemble.add_nodes", "building the report"),
        ("gradviz.report.with_patches", "building the report"),
        ("gradviz.record.spread.losses_of", "depends on other examples"),
    ],
)
def test_gradviz_owns_up_to_its_own_work(function, work, monkeypatch, tmp_path):
    model = small_model()
    model.compile("sgd", "mse")
    before = model.get_weights()
    monkeypatch.setattr(function, lambda *_: np.ones(HUGE))
    report = gradviz.check(lambda: model.train_on_batch(data(8, 4), data(8, 1)), compiled=False)
    (finding,) = report.findings
    assert finding.kind == "out_of_memory" and not report.ok
    assert "gradviz itself" in finding.message and work in finding.message
    assert all(np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True))
    for name in ("report.json", "report.html"):
        report.save(tmp_path / name)
    assert str(gradviz.load(tmp_path / "report.json")) == str(report)


def test_a_full_disk_is_not_lack_of_memory():
    def loss():
        tf.square(weights(4))
        raise tf.errors.ResourceExhaustedError(None, None, "log.txt; No space left on device")

    only_alarm(gradviz.check(loss), "forward_error")
