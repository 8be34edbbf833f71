"""Unscaled inputs drive tanh so far out that its derivative is exactly zero."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient", "vanishing"], "parameters": {"first": "zero", "head": "flowing"}}


def build():
    tf.random.set_seed(0)
    first, head = tf.Variable(tf.random.uniform((6, 4), 0.2, 1.0)), tf.Variable(tf.random.normal((4, 1)))
    pixels = tf.random.uniform((5, 6), 50.0, 255.0)

    def step():
        hidden = tf.tanh(pixels @ first)  # culprit
        return tf.reduce_mean(tf.square(hidden @ head - 1.0))

    return step, (), {"wrt": {"first": first, "head": head}}
