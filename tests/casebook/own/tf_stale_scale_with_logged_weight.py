"""A scale was computed before the step, which reads its variable only to log it."""

import tensorflow as tf

EXPECT = {"kind": ["not_recorded"], "parameters": {"raw": "none"}}


raw = tf.Variable([0.6, 1.7, -0.8])
scale = tf.exp(raw)  # culprit


def build():
    seen = []

    def step():
        seen.append(tf.identity(raw))
        return tf.reduce_sum(tf.square(scale - 0.25))  # culprit

    return step, (), {"wrt": {"raw": raw}}
