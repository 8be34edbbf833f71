"""A regression head ends in a ReLU whose input is negative for every sample."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["zero_gradient"], "parameters": {"body": "zero", "head": "zero"}}


def build():
    keras.utils.set_random_seed(0)
    body, head = layers.Dense(4, "tanh"), layers.Dense(1, bias_initializer=keras.initializers.Constant(-6.0))
    x, y = tf.random.normal((8, 3)), tf.random.uniform((8, 1))

    def step():
        raw = head(body(x))
        price = tf.nn.relu(raw)  # culprit
        return tf.reduce_mean(tf.square(price - y))

    step()
    return step, (), {"wrt": {"body": body.kernel, "head": head.kernel}}
