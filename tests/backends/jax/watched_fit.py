"""Keras's `fit` on JAX under a watcher. It runs as a script, since Keras chooses its backend once."""

import keras
import numpy as np
import pytest

import gradviz

X = np.random.default_rng(0).uniform(0.5, 2, (48, 3)).astype("float32")
POISONED = X.copy()
POISONED[4 * 9 + 2, 1] = -1


class Logarithm(keras.Layer):
    def call(self, x):
        return keras.ops.log(x)


class Interrupt(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if batch == 3:
            raise KeyboardInterrupt


def built(optimizer=lambda: keras.optimizers.Adam(0.01), **options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, name="first"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((3,)), Logarithm(), *layers, keras.layers.Dense(1)], name="net")
    model.compile(optimizer(), "mse", **options)
    return model


def fit(model, x, **options):
    model.fit(x, np.ones(len(x)), batch_size=4, shuffle=False, verbose=0, **options)
    return model


def assert_same(ours, theirs):
    states = ([*model.non_trainable_variables, *model.weights, *model.optimizer.variables] for model in (ours, theirs))
    for one, other in zip(*states, strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())


def a_bad_batch_and_an_interrupt_leave_a_usable_model():
    model, plain = built(), built()
    with pytest.raises(gradviz.BadStep) as caught, gradviz.watch(model, every=4) as watcher:
        fit(model, POISONED)
    finding = caught.value.report.findings[0]
    assert (caught.value.step, finding.source.code) == (9, "return keras.ops.log(x)"), str(caught.value)
    assert "row 2 is bad" in finding.message and "net/first/kernel" in caught.value.report.parameters
    assert watcher.history["net/first"][0] == [0, 4, 8, 9]
    assert_same(model, fit(plain, X[:36]))

    with pytest.raises(KeyboardInterrupt), watcher:
        fit(model, X, callbacks=[Interrupt()])
    assert_same(model, fit(plain, X[:12]))
    with watcher:
        fit(model, X, epochs=2, validation_split=0.25)
    assert_same(model, fit(plain, X, epochs=2, validation_split=0.25))
    assert_same(fit(model, X), fit(plain, X))


def a_loss_scaler_may_skip_and_an_execution_is_taken_apart():
    def scaler():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), initial_scale=2.0**127)

    model = built(scaler, steps_per_execution=5)
    with gradviz.watch(model):
        fit(model, X)
    assert model.optimizer.dynamic_scale.numpy() < 2.0**127
    assert_same(model, fit(built(scaler), X))


if __name__ == "__main__":
    a_bad_batch_and_an_interrupt_leave_a_usable_model()
    a_loss_scaler_may_skip_and_an_execution_is_taken_apart()
