"""Volume rendering multiplies transparencies, one of which is exactly zero, and takes the log of the result."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"density": "nonfinite"}}


def build():
    density = tf.Variable([0.5, 200.0, 1.0])

    def step():
        clear = tf.math.cumprod(tf.exp(-density))
        return -tf.reduce_mean(tf.math.log(clear))  # culprit

    return step, (), {"wrt": {"density": density}}
