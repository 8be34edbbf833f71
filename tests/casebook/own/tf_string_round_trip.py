"""Activations are serialised, as if sent to another worker, and parsed again."""

import tensorflow as tf

EXPECT = {"kind": ["non_differentiable", "left_graph"], "parameters": {"client": "none", "server": "flowing"}}


def build():
    tf.random.set_seed(0)
    client, server = tf.Variable(tf.random.normal((3, 4))), tf.Variable(tf.random.normal((4, 1)))
    x = tf.random.normal((5, 3))

    def step():
        message = tf.io.serialize_tensor(tf.tanh(x @ client))  # culprit
        received = tf.io.parse_tensor(message, tf.float32)
        return tf.reduce_mean(tf.square(received @ server - 1.0))

    return step, (), {"wrt": {"client": client, "server": server}}
