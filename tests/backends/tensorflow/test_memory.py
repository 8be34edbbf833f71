"""A check's memory follows one step. It is counted in tensors that are alive, so that small models can show it."""

import weakref
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.cases import Case, cases_of
from support.lean import turn_lean
from support.on_tensorflow import assert_norms, data, only_alarm, plain_gradients, weights
from support.witness import Witness
from tensorflow.python.eager import execute

import gradviz
from gradviz.record.keeping import keeper

ROWS, WIDTH = 48, 16
X = data(ROWS, WIDTH)


@pytest.fixture(autouse=True)
def no_budget(monkeypatch):
    turn_lean(monkeypatch)


@pytest.fixture
def peak_of(monkeypatch):
    """Gives the function that checks some code, and counts the most activations that were alive at once."""
    monkeypatch.setattr(keeper, "WAITING", 0)
    alive, peaks, run = Witness(), Witness(), execute.quick_execute

    def counted(*args, **kwargs):
        outputs = run(*args, **kwargs)
        if made := [each for each in outputs or () if each.shape == (ROWS, WIDTH)]:
            alive[:] = [each for each in alive if each() is not None] + list(map(weakref.ref, made))
            peaks(len(alive))
        return outputs

    def peak_of(code, *args, **options):
        alive.clear()
        peaks.clear()
        report = gradviz.check(code, *args, **options)
        assert report.ok and not any("let go" in line for line in report.unchecked), str(report)
        return max(peaks), report

    monkeypatch.setattr(execute, "quick_execute", counted)
    monkeypatch.setattr(execute, "execute", counted)
    return peak_of


def compiled_model():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = layers.Dense(WIDTH, "silu"), layers.Dropout(0.2), layers.BatchNormalization(), layers.Dense(WIDTH, "tanh")
    model = keras.Sequential([keras.Input((WIDTH,)), *hidden, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    return model


def take_pass(loss, variables):
    plain_gradients(loss, variables)


def train(loss, variables):
    for variable, gradient in zip(variables, plain_gradients(loss, variables), strict=True):
        variable.assign_sub(1e-3 * gradient)


def evaluation(batches):
    model, x = compiled_model(), data(ROWS * batches, WIDTH).numpy()
    model.evaluate(x, x[:, :1], batch_size=ROWS, verbose=0)
    model.train_on_batch(X, X[:, :1])


def generation(tokens):
    w, state = weights(WIDTH, WIDTH), X
    for _ in range(tokens):
        state = tf.nn.dropout(tf.nn.silu(state @ w), 0.1) / 4 + tf.random.normal(X.shape)
    state = tf.stop_gradient(state)
    train(lambda: tf.reduce_mean(tf.tanh(state @ w) ** 2), [w])


def accumulation(micro_batches):
    w, total = weights(WIDTH, WIDTH), 0.0
    for number in range(micro_batches):
        with tf.GradientTape(persistent=True) as tape:
            hidden = tf.tanh(tf.nn.dropout(X + number, 0.1) @ w)
            loss = tf.reduce_mean(tf.tanh(hidden @ w) ** 2)
        total += tape.gradient(loss, w)
    w.assign_sub(1e-4 * total)


@pytest.mark.parametrize("work", [evaluation, generation, accumulation])
def test_a_longer_run_holds_no_more(work, peak_of):
    assert peak_of(work, 18, compiled=False)[0] <= peak_of(work, 6, compiled=False)[0] + 1


@pytest.mark.parametrize("has_tape", [True, False], ids=["the code's pass", "gradviz's pass"])
@pytest.mark.parametrize("checkpointed", [tf.recompute_grad, keras.remat])
def test_a_checkpointed_block_keeps_only_its_input(checkpointed, has_tape, peak_of):
    w, blocks, depth = weights(WIDTH, WIDTH), 6, 8

    def block(hidden):
        for _ in range(depth):
            hidden = tf.tanh(hidden @ w / 2)
        return hidden

    def loss():
        hidden = X
        for _ in range(blocks):
            hidden = checkpointed(block)(hidden)
        return tf.reduce_mean(hidden**2)

    peak, report = peak_of(partial(take_pass, loss, [w]) if has_tape else loss, wrt={"w": w})
    assert peak < 2 * blocks + 3 * depth + 6  # a plain tape holds two for each of the 48 layers
    assert_norms(report.parameters, plain_gradients(loss, {"w": w}))


def test_a_tape_holds_no_operand_of_a_linear_op(peak_of):
    w = weights(WIDTH, WIDTH)

    def loss():
        hidden = X @ w
        for _ in range(20):
            hidden = hidden - tf.reduce_mean(hidden, 1, keepdims=True) + 1
        return tf.reduce_mean(hidden**2)

    peak, report = peak_of(partial(take_pass, loss, [w]), wrt={"w": w})
    assert peak < 15
    assert_norms(report.parameters, plain_gradients(loss, {"w": w}))


def test_an_interpreted_graph_frees_what_it_has_used(peak_of):
    w = weights(WIDTH, WIDTH)

    @tf.function
    def features(hidden):
        for _ in range(30):
            hidden = tf.sin(hidden) * 1.1
        return hidden

    graph = features.get_concrete_function(X)

    def step():
        given = tf.stop_gradient(graph(X))
        train(lambda: tf.reduce_mean(tf.tanh(given @ w) ** 2), [w])

    assert peak_of(step)[0] < 15


def test_a_nan_in_the_40th_micro_batch_is_located_with_its_evidence(monkeypatch):
    monkeypatch.setattr(keeper, "WAITING", 0)
    w, batches = weights(WIDTH, WIDTH), np.ones((64, ROWS, WIDTH), np.float32)
    batches[39, 17, 3] = -1

    def step():
        total = 0.0
        for batch in batches:
            total += plain_gradients(lambda: tf.reduce_mean(tf.math.log(tf.sigmoid(X @ w) * batch)), w)  # noqa: B023
        w.assign_sub(1e-4 * total)

    report = gradviz.check(step)
    finding = only_alarm(report, "nonfinite_forward", "tf.math.log")
    assert finding.node.endswith("-39") and "negative" in finding.message and "[17, 3]" in finding.message


@pytest.mark.parametrize("has_tape", [True, False])
def test_a_toggle_runs_the_code_again_with_the_same_draws(has_tape):
    named, drawn = {"first": weights(WIDTH, WIDTH), "second": weights(WIDTH, 1)}, Witness()

    def loss(cut, mask):
        return tf.reduce_mean((cut(tf.tanh(X @ named["first"]) * mask) @ named["second"]) ** 2)

    def code():
        mask = tf.cast(tf.random.uniform(X.shape) > 0.5, tf.float32)
        drawn(mask.numpy())
        cut_loss = partial(loss, tf.stop_gradient, mask)
        return take_pass(cut_loss, named) if has_tape else cut_loss()

    report = gradviz.check(code, wrt=named)
    released = report.rerun(release=[only_alarm(report, "stop_gradient").node])
    assert len(drawn) == 2 and np.array_equal(*drawn)
    assert_norms(released.parameters, plain_gradients(lambda: loss(tf.identity, drawn[0]), named))


@pytest.mark.parametrize("source", ["numpy", "tensorflow", "pooling"])
def test_what_drew_random_numbers_is_not_run_again(source):
    w, expected = weights(WIDTH, WIDTH), Witness()

    @tf.custom_gradient
    def noisy(hidden):
        noise = np.random.rand(ROWS, WIDTH).astype("float32") if source == "numpy" else tf.random.uniform(X.shape)
        return hidden * noise, lambda upstream: upstream * noise

    def pooled(hidden):
        return tf.nn.fractional_max_pool(hidden[None, ..., None], [1, 1.7, 1.7, 1])[0]

    def loss():
        with tf.GradientTape() as tape:
            value = tf.reduce_sum((pooled if source == "pooling" else noisy)(X @ w) ** 2)
        expected((tape, value))
        return value

    report = gradviz.check(loss, wrt={"w": w})
    tape, value = expected[0]
    assert_norms(report.parameters, {"w": tape.gradient(value, w)})


def test_a_toggle_reaches_a_tangent():
    w = weights(WIDTH, WIDTH)

    def loss(cut=tf.stop_gradient):
        with tf.autodiff.ForwardAccumulator(X, tf.ones_like(X)) as accumulator:
            out = cut(tf.tanh(X @ w)) @ w
        return tf.reduce_mean(accumulator.jvp(out, unconnected_gradients="zero") ** 2 + out**2)

    report = gradviz.check(loss, wrt={"w": w})
    released = report.rerun(release=[node.id for node in report.nodes.values() if node.op == "StopGradient"])
    assert_norms(released.parameters, plain_gradients(partial(loss, tf.identity), {"w": w}))


def test_a_toggle_finds_its_op_in_a_saved_model_that_had_never_run(tmp_path):
    module = tf.Module()
    module.w = weights(WIDTH, 1)
    module.loss = tf.function(lambda: tf.reduce_sum(tf.stop_gradient(X @ module.w)), input_signature=[])
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    report = gradviz.check(lambda: loaded.loss(), wrt={"w": loaded.w})
    released = report.rerun(release=[only_alarm(report, "stop_gradient").node])
    assert_norms(released.parameters, {"w": tf.reduce_sum(X, 0)})


def test_a_loss_over_many_batches_is_still_differentiated(monkeypatch):
    monkeypatch.setattr(keeper, "WAITING", 0)
    w = weights(WIDTH, 1)

    def loss():
        return sum(tf.reduce_mean(tf.tanh(data(ROWS, WIDTH, seed=seed) @ w) ** 2) for seed in range(12))

    assert_norms(gradviz.check(loss, wrt={"w": w}).parameters, plain_gradients(loss, {"w": w}))


def test_a_cut_is_measured_however_much_data_its_pass_took(monkeypatch):
    monkeypatch.setattr(keeper, "WAITING", 0)
    named = {"first": weights(WIDTH, WIDTH), "second": weights(WIDTH, 1)}

    def loss():
        hidden = sum(tf.tanh(data(ROWS, WIDTH, seed=seed) @ named["first"]) for seed in range(12))
        return tf.reduce_mean((tf.stop_gradient(hidden) @ named["second"] + data(ROWS, 1)) ** 2)

    report = gradviz.check(partial(take_pass, loss, named), wrt=named)
    assert "arrives here with norm" in only_alarm(report, "stop_gradient").message and not report.unchecked


@pytest.mark.parametrize(
    "path",
    [
        each if at % 20 == 0 else pytest.param(*each.values, id=each.id, marks=pytest.mark.slow)
        for at, each in enumerate(cases_of("tf"))
    ],
)
def test_a_case_keeps_its_diagnosis(path, tmp_path):
    if path.stem == "tf_flow_singular_mixing" and tf.__version__.startswith("2.18."):
        pytest.skip("its derivative raises on this version")
    Case(path, tmp_path).assert_passes()
