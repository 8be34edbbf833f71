"""Code that has a past: it has run, failed or been debugged before the check."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.on_tensorflow import only_alarm, plain_gradients, small_model

import gradviz

X = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)


def failed_step(model, optimizer, rounding):
    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(rounding[0](model(X)) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    with pytest.raises(ValueError, match="No gradients provided"):
        step()
    return step


def test_a_model_that_was_built_by_a_failed_trace_gets_its_first_values():
    model = keras.Sequential([keras.layers.Dense(2, kernel_initializer="ones")])
    step = failed_step(model, keras.optimizers.Adam(), [tf.round])
    report = gradviz.check(step)
    assert report.nodes[only_alarm(report, "non_differentiable").node].op == "Round"
    assert np.array_equal(model.get_weights()[0], np.ones((3, 2)))


def test_an_optimizer_that_was_built_by_a_failed_trace_gets_its_first_values():
    model, rounding = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]), [tf.round]
    optimizer = keras.optimizers.Adam()
    step = failed_step(model, optimizer, rounding)
    rounding[0] = tf.identity
    report = gradviz.check(step)
    assert report.ok and report.exception is None
    assert np.array_equal(optimizer.variables[2], np.zeros((3, 2)))


def test_a_variable_whose_initialiser_is_lost_is_refused():
    made = []

    def make():
        made.append(tf.Variable(lambda: tf.ones(2), name="late"))
        raise KeyError

    with pytest.raises(KeyError):
        tf.function(make, autograph=False)()
    gc.collect()
    with pytest.raises(RuntimeError, match=r"`late` has no value.*make the model"):
        gradviz.check(lambda: tf.reduce_sum(made[0]))


class KeepsATensor(tf.Module):
    def __init__(self):
        self.w, self.positions = tf.Variable(tf.ones(3), name="w"), None

    @tf.function
    def __call__(self, x):
        if self.positions is None:
            self.positions = tf.range(3.0)
        return tf.reduce_sum((x + self.positions) * self.w)


@pytest.mark.parametrize("compile_step", [lambda step: step, tf.function])
def test_a_tensor_that_the_first_trace_cached_does_not_stop_a_watched_run(compile_step):
    def train(wrap):
        model = KeepsATensor()
        step = compile_step(lambda x: model.w.assign_sub(0.1 * plain_gradients(lambda: model(x), model.w)))
        step(tf.constant(X))
        step = wrap(step)
        step(tf.constant(X))
        return model.w.numpy(), step

    watched, watcher = train(gradviz.watch)
    assert np.array_equal(watched, train(lambda step: step)[0]) and list(watcher.history) == ["w"]


def test_a_tensor_that_the_first_trace_cached_is_no_fault():
    model = KeepsATensor()
    loss = float(model(X))
    report = gradviz.check(model, X)
    assert not report.findings and report.loss == pytest.approx(loss)
    assert report.parameters["w"].norm == pytest.approx(np.linalg.norm((X + np.arange(3)).sum(0)))


@pytest.mark.parametrize("by_the_checked_code", [False, True])
def test_tensorflows_numerics_checks_wait_until_the_check_is_over(by_the_checked_code):
    w = tf.Variable([0.0, 1.0])
    compiled = tf.function(lambda: tf.reduce_sum(tf.math.log(w)))

    def loss():
        if by_the_checked_code:
            tf.debugging.enable_check_numerics()
        return compiled()

    try:
        if not by_the_checked_code:
            tf.debugging.enable_check_numerics()
            with pytest.raises(tf.errors.InvalidArgumentError):
                loss()
        report = gradviz.check(loss)
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.math.log(w)
    finally:
        tf.debugging.disable_check_numerics()
    assert report.nodes[only_alarm(report, "nonfinite_forward").node].op == "Log"
    assert any("enable_check_numerics" in sentence for sentence in report.unchecked)


def test_a_check_in_the_code_does_not_hide_where_the_nan_is_born():
    w = tf.Variable([-1.0, 1.0])
    report = gradviz.check(lambda: tf.debugging.check_numerics(plain_gradients(lambda: tf.sqrt(w), w), "gradient"))
    by_op = {report.nodes[finding.node].op: finding for finding in report.findings}
    assert by_op["Sqrt"].kind == "nonfinite_forward" and "first produces it" in by_op["CheckNumerics"].fix


def test_a_step_counter_is_no_parameter():
    w, counter = tf.Variable(2.0), tf.Variable(1)

    def loss():
        counter.assign_add(1)
        assert int(counter) == 2
        return w * w

    report = gradviz.check(loss)
    assert list(report.parameters) == ["w"] and not report.findings


def test_a_trace_that_is_out_of_date_is_named_as_the_cause():
    w, settings = tf.Variable(2.0), {"weight": 0.0}

    def loss():
        return settings["weight"] * w * w + w

    compiled = tf.function(loss)
    compiled()
    settings["weight"] = 1.0
    finding = only_alarm(gradviz.check(compiled), "mode_mismatch")
    assert "out of date" in finding.message and "Trace it again" in finding.fix
    assert gradviz.check(tf.function(loss)).ok


def test_a_layer_that_was_unfrozen_after_training_needs_a_new_compile():
    model, x, y = small_model(), np.ones((2, 4), "float32"), np.ones((2, 1), "float32")
    model.layers[0].trainable = False
    model.compile("sgd", "mse")
    model.train_on_batch(x, y)
    model.layers[0].trainable = True
    findings = gradviz.check(model.train_on_batch, x, y).findings
    assert findings and all("compile" in finding.fix and "Nothing" not in finding.fix for finding in findings)
    model.compile("sgd", "mse")
    assert gradviz.check(model.train_on_batch, x, y).ok


def test_an_embedding_that_was_built_by_a_failed_trace_gets_its_first_values():
    model = keras.Sequential([keras.layers.Embedding(5, 2), keras.layers.Dense(1)])
    loss = tf.function(lambda: tf.reduce_sum(tf.constant(model(np.array([1, 2])).numpy())))
    with pytest.raises(AttributeError):
        loss()
    assert "left_graph" in [finding.kind for finding in gradviz.check(loss).findings]


@pytest.mark.parametrize("compile_step", [lambda step: step, tf.function])
def test_a_bad_first_step_leaves_what_it_built_with_its_first_values(compile_step):
    model = keras.Sequential([keras.layers.Dense(2, kernel_initializer="ones"), keras.layers.BatchNormalization()])
    optimizer = keras.optimizers.Adam()

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sqrt(model(X + 1, training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    with pytest.raises(gradviz.BadStep) as caught:
        gradviz.watch(compile_step(step))()
    only_alarm(caught.value.report, "nonfinite_forward", "tf.sqrt")
    assert np.array_equal(model.get_weights()[0], np.ones((3, 2)))
    assert np.array_equal(model.layers[1].moving_mean, np.zeros(2))
    assert np.array_equal(optimizer.variables[2], np.zeros((3, 2))) and int(optimizer.iterations) == 0
