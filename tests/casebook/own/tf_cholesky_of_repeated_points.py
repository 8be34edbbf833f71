"""A Gaussian process sees one point twice and adds no jitter."""

import tensorflow as tf

EXPECT = {"kind": ["ill_conditioned", "nonfinite_forward"], "parameters": {"length": "nonfinite"}}


def build():
    length, x = tf.Variable(1.0), tf.constant([[0.0], [0.0], [1.0]])

    def step():
        kernel = tf.exp(-tf.square((x - tf.transpose(x)) / length))
        factor = tf.linalg.cholesky(kernel)  # culprit
        return tf.reduce_sum(tf.math.log(tf.linalg.diag_part(factor)))

    return step, (), {"wrt": {"length": length}}
