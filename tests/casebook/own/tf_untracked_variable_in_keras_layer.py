"""A Keras 3 layer keeps a tf.Variable, which fit never updates."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["not_optimized"], "parameters": {"dense": "flowing"}, "own_backward": True}


class Temperature(layers.Layer):
    def __init__(self):
        super().__init__()
        self.heat = tf.Variable(2.0)

    def call(self, logits):
        return logits / self.heat


def build():
    keras.utils.set_random_seed(0)
    dense, temperature = layers.Dense(3), Temperature()
    model = keras.Sequential([keras.Input((4,)), dense, temperature])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, y = np.random.randn(6, 4).astype("float32"), np.arange(6) % 3
    return (
        lambda: model.fit(x, y, batch_size=3, verbose=0),
        (),
        {"wrt": {"dense": dense.kernel, "heat": temperature.heat}},
    )
