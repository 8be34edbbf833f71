"""A custom rule for two inputs returns one gradient."""

import tensorflow as tf

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "ValueError"}


@tf.custom_gradient
def product(a, b):
    return a * b, lambda upstream: upstream * b  # culprit


def build():
    a, b = tf.Variable([1.0, 2.0]), tf.Variable([0.5, 0.3])

    def step():
        return tf.reduce_sum(product(tf.tanh(a), tf.tanh(b)))  # culprit

    return step, (), {"wrt": {"a": a, "b": b}}
