"""Gamma correction has an infinite slope at black pixels."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"gain": "nonfinite"}}


def build():
    gain, image = tf.Variable([1.2, 0.9, 1.1]), tf.constant([[0.0, 0.3, 0.6], [0.2, 0.5, 0.9]])

    def step():
        shown = (gain * image) ** (1 / 2.2)  # culprit
        return tf.reduce_mean(tf.abs(shown - 0.5))

    return step, (), {"wrt": {"gain": gain}}
