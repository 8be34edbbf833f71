"""A Gaussian process's likelihood with a learned noise floor, in float64, verified."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"length": "flowing", "noise": "flowing"}}


def build():
    length, noise = tf.Variable(1.0, dtype=tf.float64), tf.Variable(-8.0, dtype=tf.float64)
    x = tf.cast(tf.linspace([0.0], [1.0], 12), tf.float64)

    def step():
        kernel = tf.exp(-tf.square((x - tf.transpose(x)) / length)) + tf.exp(noise) * tf.eye(12, dtype=tf.float64)
        factor = tf.linalg.cholesky(kernel)
        fit = tf.reduce_sum(tf.square(tf.linalg.triangular_solve(factor, tf.sin(3.0 * x))))
        return 0.5 * fit + tf.reduce_sum(tf.math.log(tf.linalg.diag_part(factor)))

    return step, (), {"wrt": {"length": length, "noise": noise}, "verify": True}
