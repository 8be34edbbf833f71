"""House prices in dollars give gradients in the billions, at one even scale through the network."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"first": "flowing", "last": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    first, middle, last = layers.Dense(8, "relu"), layers.Dense(8, "relu"), layers.Dense(1)
    area, price = tf.random.uniform((8, 2), 500.0, 3000.0), tf.random.uniform((8, 1), 2e5, 9e5)

    def step():
        return tf.reduce_mean(tf.square(last(middle(first(area))) - price))

    step()
    return step, (), {"wrt": {"first": first.kernel, "last": last.kernel}}
