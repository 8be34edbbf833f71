"""Twelve linear layers start from unit-variance weights, under a squared error."""

import tensorflow as tf

EXPECT = {"kind": ["exploding"], "parameters": {"first": "flowing"}}


def build():
    tf.random.set_seed(0)
    weights, x = [tf.Variable(tf.random.normal((16, 16))) for _ in range(12)], tf.random.normal((2, 16))

    def step():
        hidden = x
        for weight in weights:
            hidden = hidden @ weight  # culprit
        return tf.reduce_mean(tf.square(hidden - 1.0))

    return step, (), {"wrt": {"first": weights[0]}}
