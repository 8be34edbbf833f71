"""In bfloat16, one minus a small epsilon is one, so the clip guards nothing."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"w": "nonfinite"}}


def build():
    w, x = tf.Variable([[4.0], [5.0]]), tf.constant([[1.0, 1.0], [0.1, -0.2]])

    def step():
        probability = tf.sigmoid(tf.cast(x @ w, tf.bfloat16))
        miss = tf.math.log(1.0 - tf.minimum(probability, 1.0 - 1e-7))  # culprit
        return -tf.cast(tf.reduce_mean(miss), tf.float32)

    return step, (), {"wrt": {"w": w}}
