"""A watcher and the traces of a tf.function. The oracle is the same training without a watcher."""

import itertools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from backends.tensorflow.test_watch import MODES, Training, assert_same, batches, root_loss, run, stopped
from support.on_tensorflow import data, only_alarm, small_model

import gradviz

SCHEDULES = ["www", "pwp", "wpw"]  # for each epoch: plain, or with a new watcher


def noisy_descent():
    tf.random.set_seed(1)
    w = tf.Variable(1.0, name="w")

    @tf.function
    def step(x=1.0):
        noise = tf.random.normal([])
        with tf.GradientTape() as tape:
            loss = (w - noise) ** 2 * tf.sqrt(x)
        w.assign_sub(0.1 * tape.gradient(loss, w))
        return noise, w + 0

    return step


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_seeded_ops_go_on_across_watchers_and_plain_calls(schedule):
    def epochs(schedule):
        step = noisy_descent()
        steps = (gradviz.watch(step, every=2) if letter == "w" else step for letter in schedule)
        return [np.array(each()).tolist() for each in steps for _ in range(3)]

    assert epochs(schedule) == epochs("ppp")


def test_seeded_ops_go_on_after_a_bad_step_if_the_code_is_the_same():
    xs = [tf.constant(x) for x in (1.0, 1.0, -1.0, 1.0, 1.0)]
    plain = noisy_descent()
    expected = [float(plain(x)[0]) for x in xs]
    step = gradviz.watch(noisy_descent())
    assert stopped(step, zip(xs)).step == 2
    assert [float(step(x)[0]) for x in xs[3:]] == expected[3:]


@pytest.mark.parametrize("schedule", ["pw", "ww"])
def test_the_dropout_of_tf_keras_goes_on_from_fit_to_fit(schedule):
    def weights(schedule):
        tf_keras.utils.set_random_seed(0)
        model = tf_keras.Sequential([tf_keras.layers.Dropout(0.3, input_shape=(4,)), tf_keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        for letter in schedule:
            with gradviz.watch(model) if letter == "w" else tf.name_scope("plain"):
                model.fit(data(20, 4), data(20, 1), batch_size=8, shuffle=False, verbose=0)
        return model.get_weights()

    assert_same(weights(schedule), weights("pp"))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_function_is_traced_once_and_keeps_the_python_values_of_then(schedule):
    w, settings, traced = tf.Variable(0.0), {"rate": 1.0}, []

    @tf.function
    def step():
        traced.append(True)
        with tf.GradientTape() as tape:
            loss = 2 * w
        w.assign_sub(settings["rate"] * tape.gradient(loss, w))

    for letter in schedule:
        (gradviz.watch(step) if letter == "w" else step)()
        settings["rate"] = 100.0
    assert len(traced) == 1 and float(w) == -6


@pytest.mark.parametrize("mode", ["graph", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_function_that_has_run_before_is_sampled_caught_and_undone(mode):
    plain, watched, from_the_start = Training(mode), Training(mode), Training(mode)
    run(plain.step, batches(9))
    feed = batches(12, poisoned=9)
    run(watched.step, itertools.islice(feed, 2))
    step, tapped = gradviz.watch(watched.step, every=2), gradviz.watch(from_the_start.step, every=2)
    bad = stopped(step, feed)
    assert bad.step == 7 and "the loss was NaN" in str(bad)
    only_alarm(bad.report, "nonfinite_forward", "tf.math.log(y)")
    assert_same(watched.state(), plain.state())
    run(tapped, batches(9))
    assert step.history.keys() == tapped.history.keys() and len(step.history) == 3
    for layer, (steps, norms) in step.history.items():
        assert steps == [0, 2, 4, 6, 7] and norms[:4] == pytest.approx(tapped.history[layer][1][1:], rel=1e-4)


def test_a_concrete_function_is_watched():
    w, v = tf.Variable([2.0, 1.0], name="w"), tf.Variable([3.0, 4.0], name="v")

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(w) + 3 * w + v * tf.sqrt(x))
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, [w, v]), 1.0)
        for variable, gradient in zip([w, v], gradients, strict=True):
            variable.assign_sub(0.1 * gradient)

    watcher = gradviz.watch(step.get_concrete_function(tf.TensorSpec(())))
    watcher(tf.constant(4.0))
    assert watcher.history == {"w": ([0], [pytest.approx(math.hypot(7, 5))]), "v": ([0], [pytest.approx(8**0.5)])}
    before = w.numpy(), v.numpy()
    assert "a gradient was NaN" in str(stopped(watcher, [(tf.constant(-1.0),)]))
    assert_same((w.numpy(), v.numpy()), before)


def test_a_function_that_was_traced_while_watched_can_be_exported(tmp_path):
    class Trainer(tf.Module):
        def __init__(self):
            self.w = tf.Variable(1.0)

        @tf.function(input_signature=[tf.TensorSpec(())])
        def step(self, x):
            with tf.GradientTape() as tape:
                loss = self.w * x
            self.w.assign_sub(tape.gradient(loss, self.w))
            return {"loss": loss}

    trainer = Trainer()
    gradviz.watch(trainer.step)(3.0)
    tf.saved_model.save(trainer, str(tmp_path), signatures={"train": trainer.step.get_concrete_function()})
    assert float(tf.saved_model.load(str(tmp_path)).signatures["train"](x=tf.constant(1.0))["loss"]) == -2


@pytest.mark.parametrize("wrap", [lambda term: term, tf.function], ids=["plain", "compiled"])
def test_the_same_watcher_goes_on_with_the_fixed_code(wrap):
    w, code = tf.Variable(1.0), {"term": tf.math.log}
    loss_of = wrap(lambda x: w * code["term"](x))

    @gradviz.watch
    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x)
        w.assign_sub(tape.gradient(loss, w))

    assert stopped(step, [(tf.constant(1.0),), (tf.constant(-2.0),)]).step == 1
    assert stopped(step, [(tf.constant(-2.0),)]).step == 2
    code["term"] = tf.abs
    step(tf.constant(-2.0))
    assert float(w) == -1


def test_the_same_watcher_goes_on_with_a_model_that_was_compiled_again():
    model, x, y = small_model(), data(16, 4), -tf.ones((16, 1))
    model.compile("sgd", root_loss)
    with gradviz.watch(model):
        with pytest.raises(gradviz.BadStep):
            model.fit(x, y, verbose=0)
        model.compile("sgd", "mse")
        assert math.isfinite(model.fit(x, y, verbose=0).history["loss"][0])


def log_of_a_draw(mode, shape=()):
    w = tf.Variable(1.0)

    def step():
        drawn = tf.reduce_max(tf.reshape(tf.random.uniform(shape), [-1])[:1])
        with tf.GradientTape() as tape:
            loss = w * tf.math.log(drawn - 0.05)
        w.assign_sub(1e-3 * tape.gradient(loss, w))

    return MODES[mode](step)


@pytest.mark.parametrize(("mode", "seed"), [("eager", 0), ("graph", 0), ("graph", None)])
def test_the_replay_has_the_draws_of_the_bad_step(mode, seed):
    tf.random.set_seed(seed)
    bad = stopped(gradviz.watch(log_of_a_draw(mode)), itertools.repeat((), 2000))
    only_alarm(bad.report, "nonfinite_forward", "tf.math.log")


@pytest.mark.parametrize(("mode", "shape"), [("xla", ()), ("graph", (300, 300)), ("eager", (300, 300))])
def test_draws_that_were_not_kept_are_named_and_no_cause_is_invented(mode, shape):
    tf.random.set_seed(0)
    report = stopped(gradviz.watch(log_of_a_draw(mode, shape)), itertools.repeat((), 2000)).report
    assert not report.ok and "mode_mismatch" not in [finding.kind for finding in report.findings]
    assert any("`RandomUniform`" in sentence for sentence in report.unchecked)


def test_a_check_does_not_hold_other_draws_against_the_compiler():
    w = tf.Variable(1.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = w * tf.math.log(tf.random.uniform([]) - 0.5)
        w.assign_sub(1e-3 * tape.gradient(loss, w))

    reports = [tf.random.set_seed(seed) or gradviz.check(step) for seed in range(8)]
    assert "mode_mismatch" not in [finding.kind for report in reports for finding in report.findings]
    assert any("other random numbers" in sentence for report in reports for sentence in report.unchecked)


def next_one(train, iterator):
    train(next(iterator))


def optional_one(train, iterator):
    train(iterator.get_next_as_optional().get_value())


def three_in_a_loop(train, iterator):
    for _ in tf.range(3):
        train(next(iterator))


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(("fetch", "count"), [(next_one, 1), (optional_one, 1), (three_in_a_loop, 3)])
def test_the_replay_has_the_batch_that_the_function_fetched(fetch, count, has_run):
    w, rows = tf.Variable(1.0), np.ones((12, 4), np.float32)
    rows[7, 2] = -1

    def train(batch):
        with tf.GradientTape() as tape:
            loss = w * tf.reduce_sum(tf.sqrt(batch["x"]))
        w.assign_sub(tape.gradient(loss, w))

    step = tf.function(lambda iterator: fetch(train, iterator))
    iterator = iter(tf.data.Dataset.from_tensor_slices({"x": rows, "name": list("abcdefghijkl")}))
    if has_run:
        step(iterator)
    watcher = gradviz.watch(step)
    bad = stopped(watcher, itertools.repeat((iterator,)))
    done = 7 // count * count
    assert bad.step == 7 // count - has_run and float(w) == 1 - 4 * done
    assert "[2]" in only_alarm(bad.report, "nonfinite_forward", "tf.sqrt").message
    assert next(iterator)["name"] == "abcdefghijkl"[done + count]
    with pytest.raises(tf.errors.InvalidArgumentError if fetch is optional_one else tf.errors.OutOfRangeError):
        run(watcher, itertools.repeat((iterator,), 9))


def test_keras_dropout_under_xla_is_said_to_differ():
    dropout, w = keras.layers.Dropout(0.3, seed=1), tf.Variable([1.0, 2.0, 3.0], name="w")

    @tf.function(jit_compile=True)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.math.log(tf.reduce_sum(dropout(w, training=True)))
        tape.gradient(loss, w)
        return loss

    report = stopped(gradviz.watch(step), itertools.repeat((), 2000)).report
    assert "mode_mismatch" not in [finding.kind for finding in report.findings]
    assert any("`StatelessRandomUniformV2`" in sentence for sentence in report.unchecked)
