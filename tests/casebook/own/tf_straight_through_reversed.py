"""A straight-through estimator is written the wrong way round."""

import tensorflow as tf

EXPECT = {"kind": ["stop_gradient", "non_differentiable"], "parameters": {"encoder": "none", "decoder": "flowing"}}


def build():
    tf.random.set_seed(0)
    encoder, decoder = tf.Variable(tf.random.normal((3, 4))), tf.Variable(tf.random.normal((4, 3)))
    x = tf.random.normal((6, 3))

    def step():
        soft = 3.0 * tf.tanh(x @ encoder)
        hard = tf.round(soft)  # culprit
        code = hard + tf.stop_gradient(soft - hard)  # culprit
        return tf.reduce_mean(tf.square(code @ decoder - x))

    return step, (), {"wrt": {"encoder": encoder, "decoder": decoder}}
