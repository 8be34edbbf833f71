"""Checkpointed blocks with kinks in them, compared with finite differences."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"first": "flowing", "second": "flowing"}}


def build():
    tf.random.set_seed(0)
    first, second = tf.Variable(tf.random.normal((3, 6))), tf.Variable(tf.random.normal((6, 2)))
    x = tf.random.normal((5, 3))
    block = tf.recompute_grad(lambda hidden: tf.nn.relu(hidden) @ second)

    def step():
        return tf.reduce_mean(tf.reduce_max(block(x @ first), axis=1))

    return step, (), {"wrt": {"first": first, "second": second}, "verify": True}
