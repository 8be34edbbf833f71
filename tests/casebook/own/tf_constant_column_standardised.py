"""Preprocessing in NumPy divided a constant column by its zero deviation."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"first": "nonfinite"}}


def build():
    keras.utils.set_random_seed(0)
    x = np.random.randn(6, 3).astype("float32")
    x[:, 1] = 4.0
    with np.errstate(invalid="ignore"):
        x = (x - x.mean(0)) / x.std(0)
    first, last = layers.Dense(4, "tanh"), layers.Dense(1)

    def step(batch):
        hidden = first(batch)  # culprit
        return tf.reduce_mean(tf.square(last(hidden)))

    step(x)
    return step, (x,), {"wrt": {"first": first.kernel, "last": last.kernel}}
