"""A VAE layer adds a KL term with the log of a scale that nothing keeps positive."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {}, "own_backward": True}


class Sample(layers.Layer):
    def call(self, mean, sigma):
        log_sigma = keras.ops.log(sigma)  # culprit
        self.add_loss(keras.ops.mean(0.5 * (mean**2 + sigma**2) - log_sigma))
        return mean + sigma * tf.random.normal(tf.shape(mean))


def build():
    keras.utils.set_random_seed(0)
    x, spread = keras.Input((3,)), layers.Dense(2)
    model = keras.Model(x, layers.Dense(3)(Sample()(layers.Dense(2)(x), spread(x))))
    model.compile("adam", "mse")
    data = np.random.randn(8, 3).astype("float32")
    return lambda: model.fit(data, data, verbose=0), (), {"wrt": {"spread": spread.kernel}}
