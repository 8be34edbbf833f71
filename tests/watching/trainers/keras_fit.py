"""What holds for Keras's `fit` on every backend. Keras chooses its backend once, so this also runs as a script."""

import os
import tempfile

import keras
import numpy as np
import pytest
from support.watched import run_watched

import gradviz

BATCH, BATCHES, BAD_BATCH = 4, 8, 5


def root_loss(target, prediction):
    return keras.ops.sqrt(keras.ops.sum(keras.ops.square(prediction) * target, axis=1))


def made(**options):
    keras.utils.set_random_seed(0)
    layers = keras.layers.Dense(3, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(0.01, **options), root_loss)
    return model


def fit(model, batches=slice(None), is_bad=False, **options):
    x = np.random.default_rng(0).normal(size=(BATCHES, BATCH, 4)).astype("float32")
    y = np.ones((BATCHES, BATCH, 2), "float32")
    y[BAD_BATCH, 1] = not is_bad
    keras.utils.set_random_seed(1)  # on PyTorch, dropout draws from the global generator
    model.fit(x[batches].reshape(-1, 4), y[batches].reshape(-1, 2), BATCH, shuffle=False, verbose=0, **options)


def state(model):
    return [variable.numpy().tolist() for variable in (*model.variables, *model.optimizer.variables)]


def a_resumed_run_counts_updates_and_loses_nothing(folder):
    """With accumulation, clipping, validation and a checkpoint after each batch."""
    options = {"gradient_accumulation_steps": 2, "global_clipnorm": 0.5}
    validating = {"validation_data": (np.ones((BATCH, 4), "float32"), np.ones((BATCH, 2), "float32"))}
    plain, model = made(**options), made(**options)
    for each in (plain, model):
        fit(each, slice(3))
    fit(plain, **validating)
    with gradviz.watch(model) as watcher:
        fit(model, **validating)
    assert state(model) == state(plain)

    file = os.path.join(folder, "last.weights.h5")
    saver = keras.callbacks.ModelCheckpoint(file, save_weights_only=True, save_freq=1)
    fit(plain, slice(BAD_BATCH))
    with watcher, pytest.raises(gradviz.BadStep) as caught:
        fit(model, is_bad=True, callbacks=[saver])
    report = caught.value.report
    finding = report.findings[0]
    assert caught.value.step == keras.ops.convert_to_numpy(plain.optimizer.iterations) == (3 + BATCHES + BAD_BATCH) // 2
    assert (finding.kind, report.nodes[finding.node].op.lower()) == ("nonfinite_backward", "sqrt"), str(report)
    assert "keras.ops.sqrt" in finding.source.code
    assert state(model) == state(plain)
    saved = made(**options)
    saved.optimizer.build(saved.trainable_variables)
    saved.load_weights(file)
    np.testing.assert_equal(saved.get_weights(), plain.get_weights())

    fit(plain, slice(BAD_BATCH, None))
    with watcher:
        fit(model, slice(BAD_BATCH, None))
    assert state(model) == state(plain)


def a_script_is_watched_by_itself():
    source = "fit(made(), slice(2))\nmodel = made()\nfor is_bad in (False, True):\n    fit(model, is_bad=is_bad)\n"
    outcome = run_watched(source, {"fit": fit, "made": made})
    assert outcome.bad_step.step == BATCHES + BAD_BATCH and "keras.ops.sqrt" in outcome.culprit
    assert all(np.isfinite(weight).all() for weight in outcome.names["model"].get_weights())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        a_resumed_run_counts_updates_and_loses_nothing(scratch)
    a_script_is_watched_by_itself()
