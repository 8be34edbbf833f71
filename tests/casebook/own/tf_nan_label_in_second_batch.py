"""One label is missing, and fit meets it in its second batch."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"dense": "nonfinite"}, "own_backward": True}


def error(truth, guess):
    return tf.square(guess - truth)  # culprit


def build():
    keras.utils.set_random_seed(0)
    dense = layers.Dense(1)
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile("sgd", error)
    x, y = np.random.randn(8, 3).astype("float32"), np.ones((8, 1), "float32")
    y[6] = np.nan
    return lambda: model.fit(x, y, batch_size=4, shuffle=False, verbose=0), (), {"wrt": {"dense": dense.kernel}}
