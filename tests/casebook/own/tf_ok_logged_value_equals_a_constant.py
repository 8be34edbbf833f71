"""A logged activation happens to equal the constant that is later added to the loss."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}}


def build():
    w, x, seen = tf.Variable([1.0, 0.5]), tf.constant([1.0, 2.0]), []

    def step():
        out = w * x
        seen.append(float(tf.reduce_max(out)))
        return tf.reduce_mean(tf.square(out - 3.0)) + 1.0

    return step, (), {"wrt": {"w": w}}
