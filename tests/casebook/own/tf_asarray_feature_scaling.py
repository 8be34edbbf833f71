"""Features are standardised with NumPy between two layers, and the first layer never moves."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["left_graph"], "parameters": {"lower": "none", "upper": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    lower, upper = layers.Dense(5, "tanh"), layers.Dense(1)
    x, y = tf.random.normal((8, 3)), tf.random.normal((8, 1))

    def step():
        hidden = lower(x)
        table = np.asarray(hidden)  # culprit
        table = (table - table.mean(0)) / table.std(0)
        return tf.reduce_mean(tf.square(upper(table) - y))

    step()
    return step, (), {"wrt": {"lower": lower.kernel, "upper": upper.kernel}}
