"""Labels run from 1 to 3 for a head with three classes."""

import tensorflow as tf

EXPECT = {"kind": ["forward_error"], "parameters": {}, "raises": "InvalidArgumentError"}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((2, 3))), tf.random.normal((3, 2))

    def step():
        each = tf.nn.sparse_softmax_cross_entropy_with_logits([1, 2, 3], x @ w)  # culprit
        return tf.reduce_mean(each)

    return step, (), {"wrt": {"w": w}}
