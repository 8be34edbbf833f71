"""Layer normalisation over a single feature outputs its offset, whatever comes in."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["zero_gradient"], "parameters": {"body": "zero", "offset": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    body, norm = layers.Dense(1), layers.LayerNormalization()
    x, y = tf.random.normal((8, 3)), tf.random.normal((8, 1))

    def step():
        hidden = body(x)
        out = norm(hidden)  # culprit
        return tf.reduce_mean(tf.square(out - y))

    step()
    return step, (), {"wrt": {"body": body.kernel, "offset": norm.beta}}
