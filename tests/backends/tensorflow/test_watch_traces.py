"""A watcher and the traces of a tf.function. The oracle is the same training without a watcher."""

import itertools
import math
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from backends.tensorflow.test_watch import MODES, Training, assert_same, batches, root_loss, run, stopped
from support.on_tensorflow import data, only_alarm, small_model

import gradviz

pytestmark = pytest.mark.filterwarnings("ignore:The loss is not tested")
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


@pytest.mark.parametrize("calls_before", [0, 1])
def test_seeded_ops_go_on_after_a_bad_step_if_the_code_is_the_same(calls_before):
    xs = [tf.constant(x) for x in (1.0, 1.0, -1.0, 1.0, 1.0)]
    plain = noisy_descent()
    expected = [float(plain(x)[0]) for x in xs]
    function = noisy_descent()
    run(function, zip(xs[:calls_before]))
    step = gradviz.watch(function)
    assert stopped(step, zip(xs[calls_before:])).step == 2 - calls_before
    assert [float(step(x)[0]) for x in xs[3:]] == expected[3:]


@pytest.mark.parametrize(
    ("library", "schedule", "at_once"),
    [(tf_keras, "pw", 1), (tf_keras, "ww", 1), (tf_keras, "ww", 2), (keras, "ww", 1), (keras, "ww", 2)],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_seeded_ops_go_on_through_a_smaller_last_batch_and_from_fit_to_fit(library, schedule, at_once):
    class Noisy(library.Model):
        def __init__(self):
            super().__init__()
            self.dense = library.layers.Dense(1)

        def call(self, inputs):
            return self.dense(tf.nn.dropout(inputs["x"], 0.3))

    def weights(schedule):
        library.utils.set_random_seed(0)
        model = Noisy()
        model.compile("sgd", "mse", steps_per_execution=at_once, jit_compile=False)
        for letter in schedule:
            with gradviz.watch(model) if letter == "w" else tf.name_scope("plain"):
                losses = model.fit(rows, epochs=2, shuffle=False, verbose=0).history["loss"]
        return [*model.get_weights(), losses]

    rows = tf.data.Dataset.from_tensor_slices((data(20, 4), data(20, 1))).batch(8)
    rows = rows.map(lambda x, y: ({"x": x, "absent": None}, y))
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


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("wrap", [lambda term: term, tf.function], ids=["plain", "compiled"])
def test_the_same_watcher_goes_on_with_the_fixed_code(wrap, has_run):
    w, code = tf.Variable(1.0), {"term": tf.math.log}
    loss_of = wrap(lambda x: w * code["term"](x))

    @tf.function
    def function(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x)
        w.assign_sub(tape.gradient(loss, w))

    if has_run:
        function(tf.constant(1.0))
    step = gradviz.watch(function)
    assert stopped(step, [(tf.constant(1.0),), (tf.constant(-2.0),)]).step == 1
    assert stopped(step, [(tf.constant(-2.0),)]).step == 2
    code["term"] = tf.abs
    step(tf.constant(-2.0))
    assert float(w) == -1
    assert "the loss was NaN" in str(stopped(step, [(tf.constant(math.nan),)]))


def test_the_same_watcher_goes_on_with_a_model_that_was_compiled_again():
    model, x, y = small_model(), data(16, 4), -tf.ones((16, 1))
    model.compile("sgd", root_loss)
    with gradviz.watch(model):
        with pytest.raises(gradviz.BadStep):
            model.fit(x, y, verbose=0)
        model.compile("sgd", "mse")
        assert math.isfinite(model.fit(x, y, verbose=0).history["loss"][0])


def test_a_model_that_has_trained_unwatched_goes_on_with_its_fixed_loss():
    model, x, y, code = small_model(), data(16, 4), tf.ones((16, 1)), {"loss": root_loss}
    model.compile("sgd", lambda y, prediction: code["loss"](y, prediction), jit_compile=False)
    model.fit(x, y, verbose=0)
    with gradviz.watch(model):
        with pytest.raises(gradviz.BadStep):
            model.fit(x, -y, verbose=0)
        code["loss"] = keras.losses.mean_squared_error
        assert math.isfinite(model.fit(x, -y, verbose=0).history["loss"][0])


def logarithmic_step(hand_out, has_penalty=False):
    """A function that has run once. For a negative input its loss is NaN, and its gradient is finite."""
    w, other, metric = tf.Variable([1.0, 2.0], name="w"), tf.Variable(1.0, name="other"), keras.metrics.Mean()

    @tf.function
    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            with tf.GradientTape() as inner:
                inner.watch(x)
                prediction = w * x
                loss = tf.reduce_mean(tf.math.log(prediction))
            if has_penalty:
                loss += tf.square(inner.gradient(loss, x) - 2)
            second = tf.square(other * x)
        gradient = tape.gradient(loss, w)
        if hand_out == "two losses":
            other.assign_sub(0.01 * tape.gradient(second, other))
        w.assign_sub(0.01 * gradient)
        if hand_out == "metric":
            metric.update_state(loss)
        # These are NaN or Inf at every step, or are no loss for other reasons.
        others = tf.math.log(-tf.reduce_sum(prediction)), tf.norm(gradient) / 0, tf.reduce_mean(prediction)
        if hand_out == "two losses":
            return second, loss
        return (*others, loss, tf.exp(1000 * loss)) if hand_out == "result" else others

    step(tf.constant(1.0))
    return step, w


@pytest.mark.parametrize(
    ("hand_out", "has_penalty"), [("result", False), ("result", True), ("metric", False), ("two losses", False)]
)
def test_the_loss_of_a_function_that_has_run_before_is_tested(hand_out, has_penalty):
    (step, w), (plain, expected) = (logarithmic_step(hand_out, has_penalty) for _ in range(2))
    xs = [(tf.constant(x),) for x in (2.0, 3.0, -1.0)]
    warnings.simplefilter("error", RuntimeWarning)
    bad = stopped(gradviz.watch(step), xs)
    run(plain, xs[:2])
    assert bad.step == 2 and "the loss was NaN" in str(bad)
    assert_same([w.numpy()], [expected.numpy()])


def test_a_loss_that_cannot_be_read_is_warned_of_and_other_results_stop_nothing():
    step, _ = logarithmic_step("nothing")
    with pytest.warns(RuntimeWarning, match="The loss is not tested") as caught:
        run(gradviz.watch(step), [(tf.constant(2.0),)] * 3)
    assert len(caught) == 1


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_loss_scaler_that_skips_forever_is_stopped_in_a_function_that_has_run_before(library):
    w = tf.Variable([1.0], name="w")
    optimizer = library.mixed_precision.LossScaleOptimizer(library.optimizers.SGD(), initial_scale=4.0)
    scale = optimizer.scale_loss if library is keras else optimizer.get_scaled_loss

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(w * x))
            scaled = scale(loss)
        optimizer.apply_gradients([(tape.gradient(scaled, w), w)])
        return loss

    step(tf.constant(1.0))
    warnings.simplefilter("error", RuntimeWarning)
    bad = stopped(gradviz.watch(step), [(tf.constant(x),) for x in [0.0] * 5 + [1.0] * 12 + [0.0] * 12])
    assert bad.step == 17 + 9 and "skipped 9 steps" in str(bad)
    assert "tf.sqrt" in bad.report.findings[0].source.code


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

    gives_nan = []
    for seed in range(8):
        tf.random.set_seed(seed)
        report = gradviz.check(step)
        gives_nan.append(math.isnan(tf.function(lambda: tf.math.log(tf.random.uniform([]) - 0.5))()))
        assert not (report.ok and gives_nan[-1])
        assert all("either a draw or" in each.message for each in report.findings if each.kind == "mode_mismatch")
    assert any(gives_nan)


def test_a_nan_that_only_xla_gives_has_no_tick_beside_dropout():
    w, dropout = tf.Variable([0.0, 2.0], name="w"), keras.layers.Dropout(0.1, seed=1)

    @tf.function(jit_compile=True)
    def step():
        with tf.GradientTape() as tape:
            size = tf.sqrt(w)
            loss = tf.reduce_sum(dropout(tf.where(w > 0.0, size, 0.0) + tf.ones((4, 2)), training=True))
        return tape.gradient(loss, w)

    report = gradviz.check(step)
    assert np.isnan(step()).any()
    assert "either a draw or the compiler" in only_alarm(report, "mode_mismatch", "tf.sqrt").message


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
