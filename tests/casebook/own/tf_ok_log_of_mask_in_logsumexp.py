"""Forbidden transitions are the log of zero, which logsumexp ignores."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"emit": "flowing"}}


def build():
    tf.random.set_seed(0)
    emit, x = tf.Variable(tf.random.normal((2, 3))), tf.random.normal((5, 2))
    moves = tf.constant([[0.5, 0.5, 0.0], [0.0, 0.5, 0.5], [0.5, 0.0, 0.5]])

    def step():
        scores, log_moves = tf.nn.log_softmax(x @ emit), tf.math.log(moves)
        alpha = scores[0]
        for score in scores[1:]:
            alpha = score + tf.reduce_logsumexp(alpha[:, None] + log_moves, axis=0)
        return -tf.reduce_logsumexp(alpha)

    return step, (), {"wrt": {"emit": emit}}
