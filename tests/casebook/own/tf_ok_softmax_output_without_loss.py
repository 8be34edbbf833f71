"""The target returns probabilities, whose plain sum would be constant."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 4))), tf.random.normal((5, 3))
    return lambda batch: tf.nn.softmax(batch @ w), (x,), {"wrt": {"w": w}}
