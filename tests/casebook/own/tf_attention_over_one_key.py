"""Attention over a single key has nothing to choose, so queries and keys never train."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["zero_gradient"], "parameters": {"query": "zero", "value": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    attention, x = layers.MultiHeadAttention(1, 3), tf.random.normal((4, 1, 3))

    def step():
        out = attention(x, x)  # culprit
        return tf.reduce_mean(tf.square(out - 1.0))

    step()
    return step, (), {"wrt": {"query": attention.query_dense.kernel, "value": attention.value_dense.kernel}}
