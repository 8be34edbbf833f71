"""A residual block is dropped for this whole batch, as stochastic depth does now and then."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"shared": "flowing"}}


def build():
    tf.random.set_seed(0)
    shared, x = tf.Variable(0.5 * tf.random.normal((3, 3))), tf.random.normal((4, 3))
    survives = tf.constant([1.0, 0.0, 1.0])

    def step():
        hidden = x
        for alive in survives:
            hidden += alive * tf.tanh(hidden @ shared)
        return tf.reduce_mean(tf.square(hidden - 1.0))

    return step, (), {"wrt": {"shared": shared}}
