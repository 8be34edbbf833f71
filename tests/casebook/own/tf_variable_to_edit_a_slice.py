"""An activation is wrapped in tf.Variable so that its boundary values can be overwritten."""

import tensorflow as tf

EXPECT = {"kind": ["left_graph"], "parameters": {"field": "none", "gain": "flowing"}}


def build():
    tf.random.set_seed(0)
    field, gain = tf.Variable(tf.random.normal((3, 6))), tf.Variable(1.5)
    x = tf.random.normal((4, 3))

    def step():
        profile = tf.Variable(tf.tanh(x @ field))  # culprit
        profile[:, 0].assign(tf.zeros(4))
        return tf.reduce_mean(tf.square(gain * profile - 1.0))

    return step, (), {"wrt": {"field": field, "gain": gain}}
