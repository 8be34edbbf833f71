"""A classifier separates its data with a wide margin, so loss and gradients are tiny."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"first": "flowing", "last": "flowing"}}


def build():
    first, last = tf.Variable([[3.0, -3.0]]), tf.Variable([[9.0], [-9.0]])
    x, y = tf.constant([[1.0], [-1.0], [2.0]]), tf.constant([[1.0], [0.0], [1.0]])

    def step():
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, tf.tanh(x @ first) @ last))

    return step, (), {"wrt": {"first": first, "last": last}}
