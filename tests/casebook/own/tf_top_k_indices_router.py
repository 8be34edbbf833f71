"""A mixture of experts uses only the indices of its router's top scores."""

import tensorflow as tf

EXPECT = {"kind": ["non_differentiable"], "parameters": {"router": "none", "experts": "flowing"}}


def build():
    tf.random.set_seed(0)
    router, experts = tf.Variable(tf.random.normal((3, 4))), tf.Variable(tf.random.normal((4, 3)))
    x, y = tf.random.normal((6, 3)), tf.random.normal((6,))

    def step():
        chosen = tf.math.top_k(x @ router, k=2).indices  # culprit
        mask = tf.reduce_sum(tf.one_hot(chosen, 4), axis=1)
        out = tf.reduce_sum(mask * tf.matmul(x, experts, transpose_b=True), axis=1)
        return {"spread": tf.math.reduce_std(out), "loss": tf.reduce_mean(tf.square(out - y))}

    return step, (), {"wrt": {"router": router, "experts": experts}}
