"""A scale was computed from its variable at the top of the script."""

import tensorflow as tf

EXPECT = {"kind": ["not_recorded"], "parameters": {"raw": "none"}}


raw = tf.Variable([0.6, 1.7, -0.8])
scale = tf.exp(raw)  # culprit


def build():
    def step():
        return tf.reduce_sum(tf.square(scale - 0.25))  # culprit

    return step, (), {"wrt": {"raw": raw}}
