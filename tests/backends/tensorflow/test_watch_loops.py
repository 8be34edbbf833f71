"""Unchanged TensorFlow loops under a watcher. The oracle is the same source, run plainly."""

import numpy as np
import pytest
from backends.tensorflow.test_watch import assert_same
from support.watched import run_plain, run_watched

DECORATORS = {"eager": "", "graph": "@tf.function", "xla": "@tf.function(jit_compile=True)"}
SCRIPT = """
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "tanh", name="first"), keras.layers.Dense(1)])
model.set_weights([np.full(each.shape, 0.25) for each in model.weights])
optimizer = keras.optimizers.Adam(0.01, gradient_accumulation_steps={accumulation})
x, y = np.random.randn(40, 4).astype("float32"), np.random.rand(40, 1).astype("float32")
y[{poisoned}] *= -1
data = tf.data.Dataset.from_tensor_slices((x, y)).map(tf.function(lambda x, y: (2 * x, y))).batch(4).take({count})
model.predict(x, verbose=0)
saved = []

{decorator}
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x) - tf.sqrt(y)))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

for batch in data:
    step(*batch)
    saved.append(model.get_weights())
"""


def script(mode="graph", poisoned="[]", count=10, accumulation=None):
    return SCRIPT.format(decorator=DECORATORS[mode], poisoned=poisoned, count=count, accumulation=accumulation)


@pytest.mark.parametrize("mode", DECORATORS)
def test_a_loop_is_stopped_before_its_next_line_sees_a_bad_weight(mode):
    expected = run_plain(script(mode, count=7))["saved"]
    out = run_watched(script(mode, poisoned=29))
    assert out.bad_step.step == 7 and "tf.sqrt(y)" in out.culprit
    assert len(out.names["saved"]) == 7
    assert_same(out.names["model"].get_weights(), expected[-1])


def test_a_bad_first_step_keeps_the_weights_that_the_cell_has_loaded():
    out = run_watched(script(poisoned=1))
    assert out.bad_step.step == 0
    assert all((weight == 0.25).all() for weight in out.names["model"].get_weights())


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_steps_count_the_updates_of_an_accumulating_optimizer(mode):
    assert run_watched(script(mode, poisoned=29, accumulation=3)).bad_step.step == 7 // 3


def test_samples_hold_the_loss_and_each_layers_change_and_type():
    out = run_watched(script(poisoned=29))
    history = out.bad_step.report._trace.incident.history
    x, y = out.names["x"][:4], out.names["y"][:4]
    predicted = 0.75 * np.tanh(0.5 * x.sum(1, keepdims=True) + 0.25) + 0.25
    assert history.losses[0] == pytest.approx(np.mean((predicted - np.sqrt(y)) ** 2), rel=1e-5)
    assert set(history.types.values()) == {"Dense"}
    assert [changes[0] for changes in history.changes.values()] == pytest.approx([0.01 / 0.25] * 2, rel=0.01)


EPOCH = """
import numpy as np, tensorflow as tf
w, rows = tf.Variable(1.0, name="w"), np.ones((8, 4), np.float32)
rows[5, 2] = -1

@tf.function
def epoch(rows):
    for x in {source}:
        with tf.GradientTape() as tape:
            loss = w * tf.reduce_sum(tf.sqrt(x))
        w.assign_sub(tape.gradient(loss, w))
"""


@pytest.mark.filterwarnings("ignore:The loss is not tested")
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("source", ["rows", "tf.data.Dataset.from_tensor_slices(rows)"])
def test_a_compiled_loop_is_one_step_that_is_undone_and_replayed_up_to_its_fault(source, has_run):
    names = run_plain(EPOCH.format(source=source) + "epoch(abs(rows))\n" * has_run)
    out = run_watched("epoch(rows)", names)
    assert "tf.sqrt(x)" in out.culprit and float(names["w"]) == 1 - 32 * has_run
    assert run_watched("epoch(abs(rows))", names).steps == 1 and float(names["w"]) == -31 - 32 * has_run


BY_HAND = """
import tensorflow as tf
w, saved = tf.Variable([1.0], name="w"), []

{decorator}
def gradient_of(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(w * x)
    return tape.gradient(loss, w)

{decorator}
def apply(total):
    w.assign_sub(total / tf.norm(total))

for pair in [(1.0, 2.0), (2.0, 2.0), (3.0, 1.0), (1.0, -1.0), (1.0, 1.0)]:
    total = 0
    for x in pair:
        total += gradient_of(tf.constant(x))
    apply(total)
    saved.append(float(w[0]))
"""


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_an_update_by_hand_after_several_passes_is_one_step(mode):
    out = run_watched(BY_HAND.format(decorator=DECORATORS[mode]))
    assert out.bad_step.step == 3 and "tf.norm(total)" in out.culprit
    assert out.names["saved"] == [0, -1, -2] and out.names["w"].numpy().tolist() == [-2]


UNBUILT = """
import keras, tensorflow as tf

class Root(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return keras.ops.sqrt(x * self.gain)

model, optimizer = keras.Sequential([Root()]), keras.optimizers.SGD()

@tf.function
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(x))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
"""


def test_a_bad_step_that_builds_the_model_is_replayed_on_the_built_one():
    out = run_watched("for x in [-1.0, 1.0]:\n    step(tf.constant([[x]]))", run_plain(UNBUILT))
    assert "keras.ops.sqrt" in out.culprit and out.names["model"].get_weights() == [1]
