"""Missing labels are NaN, and the mask is applied after the error is squared."""

import numpy as np
import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward", "nonfinite_backward"], "parameters": {"w": "nonfinite"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 1))), tf.random.normal((4, 3))
    y = tf.constant([[1.0], [np.nan], [0.5], [2.0]])

    def step():
        error = tf.square(x @ w - y)  # culprit
        return tf.reduce_mean(tf.where(tf.math.is_nan(y), 0.0, error))

    return step, (), {"wrt": {"w": w}}
