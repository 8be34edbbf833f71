"""`watch` on TensorFlow steps and Keras's `fit`. The oracle is the same training without a watcher."""

import gc
import itertools
import math
import os
import runpy
import warnings
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support.on_tensorflow import data, only_alarm, small_model

import gradviz
from gradviz.trace.privacy import Redactor

MODES = {"eager": lambda step: step, "graph": tf.function, "xla": tf.function(jit_compile=True)}
modes = pytest.mark.parametrize("mode", MODES)
modes_beside_the_contracts = pytest.mark.parametrize("mode", ["eager", "xla"])  # tests/contract uses tf.function


class Training:
    """A regression through a logarithm, with dropout, batch normalisation and Adam."""

    def __init__(self, mode="graph", optimizer=None):
        self.model = small_model(keras.layers.BatchNormalization(name="norm"), keras.layers.Dropout(0.3, seed=1))
        self.optimizer = optimizer or keras.optimizers.Adam(0.01)
        self.step = MODES[mode](self.plain_step)

    def plain_step(self, x, y):
        with tf.GradientTape() as tape:
            target = tf.math.log(y)
            loss = tf.reduce_mean(tf.square(self.model(x, training=True) - target))
            scaled = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(scaled, self.model.trainable_weights), self.model.trainable_weights)
        return loss

    def state(self):
        return [np.array(variable) for variable in (*self.model.variables, *self.optimizer.variables)]


def batches(count, poisoned=None):
    for step in range(count):
        y = np.exp(data(8, 1, seed=100 + step))
        y[3] *= -1 if step == poisoned else 1
        yield data(8, 4, seed=step), tf.constant(y)


def run(step, feed):
    for batch in feed:
        step(*batch)


def stopped(step, feed):
    with pytest.raises(gradviz.BadStep) as caught:
        run(step, feed)
    return caught.value


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one, other)


@modes_beside_the_contracts
def test_a_poisoned_batch_is_caught_undone_and_training_goes_on(mode):
    plain = Training(mode)
    run(plain.step, batches(23))
    watched = Training(mode)
    step = gradviz.watch(watched.step, every=5)
    feed = batches(30, poisoned=23)
    bad = stopped(step, feed)
    assert bad.step == 23 and "Step 23" in str(bad.report) and "step 23" in str(bad)
    finding = only_alarm(bad.report, "nonfinite_forward", "tf.math.log(y)")
    assert bad.report.nodes[finding.node].op == "Log"
    assert_same(watched.state(), plain.state())
    run(step, feed)
    run(plain.step, itertools.islice(batches(30), 24, None))
    assert_same(watched.state(), plain.state())


def test_the_replay_has_the_dropout_of_the_bad_step():
    def build():
        dropout, w = keras.layers.Dropout(0.3, seed=1), tf.Variable([1.0, 2.0, 3.0], name="w")

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.math.log(tf.reduce_sum(dropout(w, training=True)))
            tape.gradient(loss, w)
            return loss

        return step

    plain = build()
    first_bad = next(number for number in range(2000) if not np.isfinite(plain()))
    bad = stopped(gradviz.watch(build()), itertools.repeat((), 2000))
    assert bad.step == first_bad > 0
    assert "tf.math.log" in bad.report.findings[0].source.code and bad.report.loss == -math.inf


def test_the_first_update_of_a_step_is_undone_when_the_second_goes_bad():
    critic, generator = tf.Variable(1.0, name="critic"), tf.Variable(2.0, name="generator")

    @tf.function
    def step(x):
        for variable, term in ((critic, tf.square), (generator, tf.math.log)):
            with tf.GradientTape() as tape:
                loss = term(variable * x)
            variable.assign_sub(0.01 * tape.gradient(loss, variable))

    watched = gradviz.watch(step)
    watched(tf.constant(1.0))
    before = critic.numpy(), generator.numpy()
    assert stopped(watched, [(tf.constant(-1.0),)]).step == 1
    assert (critic.numpy(), generator.numpy()) == before


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_backward_pass_that_raises(mode):
    w = tf.Variable(tf.eye(2), name="w")

    def step(scale):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.linalg.sqrtm(w * scale))
        w.assign_sub(0.01 * tape.gradient(loss, w))

    bad = stopped(gradviz.watch(MODES[mode](step)), [(tf.constant(1.0),), (tf.constant(0.0),)])
    assert bad.step == 1 and isinstance(bad.__cause__, tf.errors.InvalidArgumentError)
    assert "sqrtm" in bad.report.findings[0].source.code and "not invertible" in bad.report.exception


def test_a_gradient_that_goes_bad_before_it_is_applied():
    w, optimizer = tf.Variable([1.0], name="w"), keras.optimizers.SGD()

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * x)
        gradient = tape.gradient(loss, w)
        optimizer.apply([gradient / tf.abs(gradient)], [w])

    bad = stopped(gradviz.watch(step), [(tf.ones(1),), (tf.zeros(1),)])
    assert str(bad.report).startswith("✗ Step 1: NaN is born in RealDiv")
    assert np.isfinite(w).all()


@modes
def test_a_huge_finite_gradient_and_a_masked_input_gradient_are_not_bad(mode):
    w = tf.Variable([1e-30, 1e-30])

    def step():
        x = tf.zeros(2)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                root = tf.sqrt(x)
            slope = inner.gradient(root, x)
            loss = tf.reduce_sum(w * 1e25 + tf.where(x > 0, slope, 0.0))
        return outer.gradient(loss, w)

    np.testing.assert_allclose(gradviz.watch(MODES[mode](step))(), [1e25, 1e25])


def test_a_fault_that_the_replay_cannot_show_is_said_so(request):
    w, (source, sink) = tf.Variable(1.0, name="w"), os.pipe()
    request.addfinalizer(lambda: (os.close(source), os.close(sink)))
    os.write(sink, bytes([1, 0, 1, 1, 1, 1]))

    def step():
        with tf.GradientTape() as tape:
            loss = w / float(os.read(source, 1)[0])
        w.assign_sub(0.1 * tape.gradient(loss, w))

    bad = stopped(gradviz.watch(step), [(), ()])
    assert "replay does not show" in str(bad.report).splitlines()[0]
    assert any("replay does not show" in sentence for sentence in bad.report.unchecked)
    assert float(w) == pytest.approx(0.9)


def half_precision_step(initial_scale, factor):
    w = tf.Variable([1e-4, 1e-4], name="w")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-9), initial_scale=initial_scale)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            half = tf.abs(tf.cast(w, tf.float16) * factor) * factor
            loss = optimizer.scale_loss(tf.reduce_sum(tf.cast(half, tf.float32)))
        optimizer.apply([tape.gradient(loss, w)], [w])

    return step, optimizer


def test_steps_that_a_loss_scaler_skips_are_normal():
    step, optimizer = half_precision_step(2.0**30, 1.0)
    watched = gradviz.watch(step, every=1)
    run(watched, itertools.repeat((), 30))
    skipped = 30 - int(optimizer.inner_optimizer.iterations)
    steps, norms = watched.history["w"]
    assert 10 < skipped == steps[0]
    assert norms[0] == pytest.approx(math.sqrt(2), rel=0.01)


def test_skips_that_persist_stop_the_run():
    step, _ = half_precision_step(2.0**12, 1000.0)
    bad = stopped(gradviz.watch(step), itertools.repeat((), 40))
    assert bad.step == 12 and "skipped 12 steps" in str(bad)
    only_alarm(bad.report, "nonfinite_backward", "factor")


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_two_loss_scalers_are_told_apart(mode):
    pair = [tf.Variable([1e-4], name=name) for name in "ab"]
    scalers = [keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-9), 2.0**power) for power in (4, 20)]

    def step():
        with tf.GradientTape(persistent=True) as tape:
            losses = [tf.reduce_sum(tf.cast(tf.abs(tf.cast(w, tf.float16)), tf.float32)) for w in pair]
            scaled = [scaler.scale_loss(loss) for scaler, loss in zip(scalers, losses, strict=True)]
        for w, scaler, loss in zip(pair, scalers, scaled, strict=True):
            scaler.apply([tape.gradient(loss, w)], [w])

    watched = gradviz.watch(MODES[mode](step), every=1)
    run(watched, itertools.repeat((), 8))
    assert watched.history == {"a": ([5, 6, 7], [1.0] * 3), "b": ([5, 6, 7], [1.0] * 3)}


def test_a_folder_called_gradients_makes_no_backward_error(tmp_path):
    script = tmp_path / "gradients" / "step.py"
    script.parent.mkdir()
    script.write_text("import tensorflow as tf\n@tf.function\ndef step(batches):\n    return batches.get_next()\n")
    step = gradviz.watch(runpy.run_path(str(script))["step"])
    with pytest.raises(tf.errors.OutOfRangeError):
        step(iter(tf.data.Dataset.range(0)))


def test_accumulated_and_per_example_gradients_are_seen_when_they_are_applied():
    w, total, optimizer = tf.Variable([1.0]), keras.Variable([0.0], trainable=False), keras.optimizers.SGD()

    def of_example(x):
        with tf.GradientTape() as tape:
            loss = tf.sqrt(w * x)
        return tape.gradient(loss, w)

    @tf.function
    def step(examples):
        total.assign(tf.reduce_sum(tf.vectorized_map(of_example, examples), 0))
        optimizer.apply([total], [w])

    assert stopped(gradviz.watch(step), [(tf.ones(2),), (tf.constant([1.0, -1.0]),)]).step == 1
    assert np.isfinite(w).all()


@modes
def test_an_update_that_spoils_a_weight_is_the_bad_step(mode):
    w, mask = tf.Variable([1.0], name="w"), tf.Variable([0.0, -math.inf], name="mask")

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * x) + mask[0]
        gradient, of_mask = tape.gradient(loss, [w, mask])
        mask.assign_sub(of_mask)
        w.assign_sub(gradient / tf.norm(gradient))

    bad = stopped(gradviz.watch(MODES[mode](step)), [(tf.constant(x),) for x in (2.0, 0.0, 1.0)])
    assert bad.step == 1 and w.numpy().tolist() == [0.0] and mask.numpy().tolist() == [-1.0, -math.inf]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_an_update_that_spoils_only_the_optimizers_state_is_the_bad_step(mode):
    w, optimizer = tf.Variable([1.0], name="w"), keras.optimizers.Adam()

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * x)
        optimizer.apply([tape.gradient(loss, w)], [w])

    assert stopped(gradviz.watch(MODES[mode](step)), [(tf.constant(x),) for x in (1.0, 1e25, 1.0)]).step == 1
    assert all(np.isfinite(each).all() for each in optimizer.variables) and int(optimizer.iterations) == 1


def test_a_variable_that_each_step_makes_is_let_go():
    made = []

    def step():
        gc.collect(1)
        delta = tf.Variable(1.0, name="delta")
        made.append(weakref.ref(delta))
        with tf.GradientTape() as tape:
            loss = delta * 2
        tape.gradient(loss, delta)

    watched = gradviz.watch(step, every=1)
    run(watched, itertools.repeat((), 20))
    assert sum(ref() is not None for ref in made) <= 2 and len(watched.history) <= 3


def test_a_network_that_trains_between_the_samples_is_not_idle():
    often, seldom, counter = tf.Variable(1.0), tf.Variable(1.0), itertools.count()

    def step():
        trained = seldom if next(counter) % 2 else often
        with tf.GradientTape() as tape:
            loss = often * seldom
        tape.gradient(loss, trained)

    assert not warnings_of(step, 30, every=2, wrt=[often, seldom])


@modes_beside_the_contracts
def test_history_holds_each_layers_norm(mode):
    model, x = small_model(), data(8, 4)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x)))
        gradients = tape.gradient(loss, model.trainable_weights)
        for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
            weight.assign_sub(0.05 * gradient)
        return tf.linalg.global_norm(gradients[:2]), tf.linalg.global_norm(gradients[2:])

    watched = gradviz.watch(MODES[mode](step), every=3)
    expected = np.array([watched() for _ in range(8)])[::3]
    assert list(watched.history) == ["net/first", "net/last"]
    for (steps, norms), column in zip(watched.history.values(), expected.T, strict=True):
        assert steps == [0, 3, 6] and norms == pytest.approx(column, rel=1e-4)


def warnings_of(step, count, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(gradviz.watch(step, **options), itertools.repeat((), count))
    return [warning for warning in caught if warning.category is RuntimeWarning]


def test_idle_parameters_are_warned_of_once():
    alive, dead, cut, unasked = (tf.Variable(1.0) for _ in range(4))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = alive + tf.nn.relu(-dead) + tf.stop_gradient(cut)
        tape.gradient(loss, [alive, dead, cut])

    found = warnings_of(step, 40, every=2, wrt={"a": alive, "b": dead, "c": cut, "d": unasked})
    none, zero = (str(warning.message) for warning in found)
    assert "`c` and `d` had no gradient" in none and "`b` had only zero gradients" in zero
    assert found[0].filename == __file__


@modes
def test_a_matrix_that_drifts_toward_singular_is_warned_of_once(mode):
    mixing, steady = tf.Variable(tf.eye(3), name="mixing"), tf.Variable(tf.eye(3), name="steady")

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.linalg.inv(mixing) + tf.linalg.inv(steady) + tf.linalg.inv(2 * mixing))
        tape.gradient(loss, [mixing, steady])
        mixing.assign(mixing * [1.0, 1.0, 0.5])

    named, placed = (str(warning.message) for warning in warnings_of(MODES[mode](step), 16, every=2))
    assert "step 10, the matrix `mixing` drifts" in named and f"{2.0**10:.3g}" in named
    assert "`MatrixInverse` at" in placed and "test_watch.py, line" in placed


def test_a_function_that_takes_no_gradient_is_warned_of():
    (warning,) = warnings_of(lambda: tf.ones(2), 30)
    assert "nothing is being watched" in str(warning.message)


def root_loss(y, prediction):
    return tf.reduce_mean(tf.square(prediction - tf.sqrt(y)))


def fit_model(library, **options):
    library.utils.set_random_seed(0)
    layers = library.layers
    middle = [layers.BatchNormalization(), *([layers.Dropout(0.3)] if library is keras else [])]
    model = library.Sequential([library.Input((4,)), layers.Dense(6, "tanh"), *middle, layers.Dense(1)])
    model.compile(library.optimizers.Adam(), root_loss, **options)
    return model


@pytest.mark.parametrize(
    ("library", "options"),
    [
        (keras, {"jit_compile": False}),
        (keras, {"jit_compile": True}),
        (keras, {"steps_per_execution": 4}),
        (keras, {"run_eagerly": True}),
        (tf_keras, {}),
    ],
    ids=["graph", "xla", "four at once", "eager", "tf_keras"],
)
def test_fit(library, options):
    x, y = data(96, 4).numpy(), np.exp(data(96, 1, seed=1))
    fit = {"batch_size": 8, "shuffle": False, "verbose": 0}
    plain, model = fit_model(library, **options), fit_model(library, **options)
    expected = plain.fit(x, y, epochs=2, **fit).history
    plain.fit(x[:72], y[:72], **fit)
    with gradviz.watch(model, every=10) as watcher:
        assert model.fit(x, y, epochs=2, **fit).history["loss"] == pytest.approx(expected["loss"])
        y[75] = -1
        with pytest.raises(gradviz.BadStep) as caught:
            model.fit(x, y, **fit)
    assert caught.value.step == 24 + 9
    only_alarm(caught.value.report, "nonfinite_forward", "tf.sqrt(y)")
    assert_same(model.get_weights(), plain.get_weights())
    assert_same(*([v.numpy() for v in each.optimizer.variables] for each in (model, plain)))
    assert [steps for steps, _ in watcher.history.values()] == [[0, 10, 20, 30, 33]] * 3
    assert math.isnan(model.fit(x, y, **fit).history["loss"][0]), "after the block, nothing is watched"


def test_the_report_is_saved_with_its_run_up(tmp_path):
    step = gradviz.watch(Training().step, every=2, save=tmp_path / "bad.json")
    bad = stopped(step, batches(9, poisoned=7))
    loaded = gradviz.load(tmp_path / "bad.json")
    assert str(loaded) == Redactor()(str(bad.report)) and loaded.to_svg() == bad.report.to_svg()
    assert "Gradient norm by layer and step" in loaded.to_svg()
    step.save(tmp_path / "norms.svg")
    assert "net/first" in (tmp_path / "norms.svg").read_text()


def test_a_full_disk_does_not_hide_the_bad_step(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    step = gradviz.watch(Training("eager").step, save=tmp_path / "bad.json")
    monkeypatch.setattr(os, "fsync", full)
    bad = stopped(step, batches(1, poisoned=0))
    assert "No space left" in bad.__notes__[0] and not list(tmp_path.iterdir())


def test_watch_decorates_a_method():
    class Trainer:
        w = tf.Variable(1.0)

        @gradviz.watch
        @tf.function
        def step(self, x):
            with tf.GradientTape() as tape:
                loss = self.w / x
            return tape.gradient(loss, self.w)

    trainer = Trainer()
    assert trainer.step(tf.constant(2.0)) == 0.5
    only_alarm(stopped(trainer.step, [(tf.constant(0.0),)]).report, "nonfinite_forward", "self.w / x")


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_session_is_refused_only_if_it_trains(use_resource):
    with tf.Graph().as_default():
        w = tf.compat.v1.Variable(1.0, use_resource=use_resource)
        train = tf.compat.v1.train.AdamOptimizer().minimize(w * w)
        start, slope = tf.compat.v1.global_variables_initializer(), tf.gradients(w * w, w)
        session = tf.compat.v1.Session()
    assert gradviz.watch(lambda: (session.run(start), session.run(slope)))() == (None, [2.0])
    for misuse in (lambda: gradviz.watch(session.run), gradviz.watch(lambda: session.run({"train": train}))):
        with pytest.raises(TypeError, match=r"check\(loss, inputs=feed, session=session\)"):
            misuse()
    assert session.run(w) == 1


MISUSE = {
    "calling a model's": (lambda: gradviz.watch(small_model())(1), TypeError, "with watcher"),
    "in a graph": (lambda: tf.function(gradviz.watch(lambda: 1))(), RuntimeError, "inside a tf.function"),
}


@pytest.mark.parametrize("name", MISUSE)
def test_misuse(name):
    misuse, error, words = MISUSE[name]
    with pytest.raises(error, match=words):
        misuse()
