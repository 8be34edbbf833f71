"""A binary network takes the sign of its weights, with no estimator for the gradient."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient", "non_differentiable"], "parameters": {"binary": "zero", "head": "flowing"}}


def build():
    tf.random.set_seed(0)
    binary, head = tf.Variable(tf.random.normal((3, 4))), tf.Variable(tf.random.normal((4, 1)))
    x = tf.random.normal((5, 3))

    def step():
        hidden = x @ tf.sign(binary)  # culprit
        return tf.reduce_mean(tf.square(tf.tanh(hidden) @ head - 1.0))

    return step, (), {"wrt": {"binary": binary, "head": head}}
