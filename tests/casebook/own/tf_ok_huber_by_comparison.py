"""A Huber loss is blended from two branches by a cast comparison, and a pinball loss by a sign test."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}}


def build():
    tf.random.set_seed(0)
    w, x, y = tf.Variable(tf.random.normal((3, 1))), tf.random.normal((12, 3)), tf.random.normal((12, 1))

    def step():
        error = y - x @ w
        small = tf.cast(tf.abs(error) < 1.0, tf.float32)
        huber = small * 0.5 * error**2 + (1.0 - small) * (tf.abs(error) - 0.5)
        return tf.reduce_mean(tf.abs(0.9 - tf.cast(error < 0.0, tf.float32)) * huber)

    return step, (), {"wrt": {"w": w}}
