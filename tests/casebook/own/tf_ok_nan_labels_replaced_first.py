"""Missing labels are replaced before the error is taken, and masked after."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"w": "flowing"}, "own_backward": True}


def loss(truth, guess):
    known = tf.math.is_finite(truth)
    return tf.where(known, tf.square(guess - tf.where(known, truth, 0.0)), 0.0)


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    model.compile("sgd", loss, metrics=["mae"])
    x = np.random.randn(4, 3).astype("float32")
    y = np.where(x[:, :2] > 0.5, np.nan, 1.0).astype("float32")
    return lambda: model.fit(x, y, verbose=0), (), {"wrt": {"w": model.layers[0].kernel}}
