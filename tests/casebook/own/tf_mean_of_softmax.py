"""The loss is the mean of a softmax, which is constant up to rounding."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient", "vanishing"], "parameters": {"w": ["zero", "flowing"]}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 5))), tf.random.normal((6, 3))

    def step():
        shares = tf.nn.softmax(x @ w)  # culprit
        return -tf.reduce_mean(shares)  # culprit

    return step, (), {"wrt": {"w": w}}
