"""Two losses are differentiated on one tape that is not persistent."""

import tensorflow as tf

EXPECT = {"kind": ["forward_error", "backward_error"], "parameters": {}, "own_backward": True, "raises": "RuntimeError"}


def build():
    a, b, x = tf.Variable(0.5), tf.Variable(1.5), tf.constant([1.0, 2.0])

    def step():
        with tf.GradientTape() as tape:
            first, second = tf.reduce_sum(tf.square(a * x)), tf.reduce_sum(tf.square(b * x))
        a.assign_sub(0.1 * tape.gradient(first, a))
        b.assign_sub(0.1 * tape.gradient(second, b))  # culprit

    return step, (), {"wrt": {"a": a, "b": b}}
