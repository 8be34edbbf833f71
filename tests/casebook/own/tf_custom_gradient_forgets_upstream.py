"""A custom softplus returns its local slope without multiplying by the incoming gradient."""

import tensorflow as tf

EXPECT = {"kind": ["wrong_gradient"], "parameters": {"w": "flowing"}}


@tf.custom_gradient
def softplus(x):
    return tf.math.log1p(tf.exp(x)), lambda upstream: tf.sigmoid(x)  # culprit


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 2))), tf.random.normal((4, 3))

    def step():
        out = softplus(x @ w)  # culprit
        return tf.reduce_mean(tf.square(out - 2.0))

    return step, (), {"wrt": {"w": w}, "verify": True}
