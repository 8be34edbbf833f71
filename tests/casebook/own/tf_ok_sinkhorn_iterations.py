"""Fifty Sinkhorn iterations forget their start, and the cost matrix gets its gradient from each."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"points": "flowing"}}


def build():
    tf.random.set_seed(0)
    points, goals = tf.Variable(tf.random.normal((4, 2))), tf.random.normal((4, 2))

    def step():
        cost = tf.reduce_sum(tf.square(points[:, None] - goals), axis=-1)
        kernel, u = tf.exp(-cost), tf.ones(4)
        for _ in range(50):
            v = 0.25 / tf.linalg.matvec(kernel, u, transpose_a=True)
            u = 0.25 / tf.linalg.matvec(kernel, v)
        return tf.reduce_sum(u[:, None] * kernel * v * cost)

    return step, (), {"wrt": {"points": points}, "verify": True}
