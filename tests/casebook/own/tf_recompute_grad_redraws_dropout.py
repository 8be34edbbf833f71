"""A checkpointed block draws a new dropout mask when it is recomputed."""

import tensorflow as tf

EXPECT = {"kind": ["wrong_gradient"], "parameters": {"w": "flowing"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 8))), tf.random.normal((6, 3))

    @tf.recompute_grad
    def block(hidden):
        return tf.nn.dropout(tf.tanh(hidden), 0.5)  # culprit

    def step():
        out = block(x @ w)  # culprit
        return tf.reduce_mean(tf.square(out - 1.0))

    return step, (), {"wrt": {"w": w}, "verify": True}
