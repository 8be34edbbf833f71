"""A hinge on the weights' norm is inactive while the weights are small."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(0.1 * tf.random.normal((3, 1))), tf.random.normal((6, 3))

    def step():
        excess = tf.nn.relu(tf.norm(w) - 5.0)
        return tf.reduce_mean(tf.square(x @ w - 1.0)) + 10.0 * excess

    return step, (), {"wrt": {"w": w}}
