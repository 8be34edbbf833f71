"""An entropy guards 0 log 0 with a single where."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward", "nonfinite_backward"], "parameters": {"w": "nonfinite"}}


def build():
    w, mask = tf.Variable([0.2, 0.5, 0.3]), tf.constant([1.0, 0.0, 1.0])

    def step():
        p = w * mask
        terms = p * tf.math.log(p)  # culprit
        return -tf.reduce_sum(tf.where(p > 0.0, terms, 0.0))

    return step, (), {"wrt": {"w": w}}
