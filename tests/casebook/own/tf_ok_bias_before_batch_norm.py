"""A bias before batch normalisation has no effect, and no gradient beyond rounding."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"kernel": "flowing", "bias": ["zero", "flowing"]}}


def build():
    keras.utils.set_random_seed(0)
    dense, head = layers.Dense(4), layers.Dense(1)
    model = keras.Sequential([keras.Input((3,)), dense, layers.BatchNormalization(), layers.ReLU(), head])
    model.compile("sgd", "mse")
    return (
        model,
        (tf.random.normal((8, 3)), tf.random.normal((8, 1))),
        {"wrt": {"kernel": dense.kernel, "bias": dense.bias, "head": head.kernel}},
    )
