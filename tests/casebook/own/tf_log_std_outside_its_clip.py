"""A policy's log-deviation starts beyond the range it is clipped to, and stays there."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient"], "parameters": {"mean": "flowing", "log_std": "zero"}}


def build():
    tf.random.set_seed(0)
    mean, log_std = tf.Variable(tf.random.normal((3, 2))), tf.Variable([3.0, 3.0])
    states, actions = tf.random.normal((6, 3)), tf.random.normal((6, 2))

    def step():
        bounded = tf.clip_by_value(log_std, -5.0, 2.0)  # culprit
        return tf.reduce_mean(0.5 * tf.square((actions - states @ mean) * tf.exp(-bounded)) + bounded)

    return step, (), {"wrt": {"mean": mean, "log_std": log_std}}
