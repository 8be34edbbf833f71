"""Mixture weights are normalised by softmax and then only summed."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient", "vanishing"], "parameters": {"logits": ["zero", "flowing"]}}


def build():
    logits = tf.Variable([0.6, 1.7, -0.8])

    def step():
        shares = tf.nn.softmax(logits)  # culprit
        return tf.square(tf.reduce_sum(shares) - 0.25)  # culprit

    return step, (), {"wrt": {"logits": logits}}
