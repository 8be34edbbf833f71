"""Encoded features are batched with tf.data on their way to the classifier."""

import tensorflow as tf

EXPECT = {"kind": ["left_graph", "non_differentiable"], "parameters": {"encoder": "none", "head": "flowing"}}


def build():
    tf.random.set_seed(0)
    encoder, head, x = (
        tf.Variable(tf.random.normal((3, 4))),
        tf.Variable(tf.random.normal((4, 1))),
        tf.random.normal((6, 3)),
    )

    def step():
        codes = tf.data.Dataset.from_tensor_slices(tf.tanh(x @ encoder)).batch(3)  # culprit
        return tf.add_n([tf.reduce_mean(tf.square(code @ head - 1.0)) for code in codes])  # culprit

    return step, (), {"wrt": {"encoder": encoder, "head": head}}
