"""Spectral normalisation assigns to its kernel and its power-iteration vector on every call."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"kernel": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    dense = layers.Dense(3)
    model = keras.Sequential([keras.Input((4,)), layers.SpectralNormalization(dense), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, (tf.random.normal((6, 4)), tf.random.normal((6, 1))), {"wrt": {"kernel": dense.kernel}}
