"""A ridge-free least-squares head solves normal equations whose features are almost collinear."""

import tensorflow as tf

EXPECT = {"kind": ["ill_conditioned"], "parameters": {"mix": "flowing"}}


def build():
    mix = tf.Variable([[1.0, 1.0], [1.0, 1.001]])
    x, y = tf.constant([[1.0, 0.2], [-0.3, 0.9], [0.5, 0.4]]), tf.constant([[1.0], [0.0], [2.0]])

    def step():
        features = x @ mix
        gram = tf.matmul(features, features, transpose_a=True)
        head = tf.linalg.solve(gram, tf.matmul(features, y, transpose_a=True))  # culprit
        return tf.reduce_mean(tf.square(features @ head - y))

    return step, (), {"wrt": {"mix": mix}}
