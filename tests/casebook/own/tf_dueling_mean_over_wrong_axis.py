"""A dueling head subtracts each advantage from itself."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient"], "parameters": {"value": "flowing", "advantage": "zero"}}


def build():
    tf.random.set_seed(0)
    value, advantage = tf.Variable(tf.random.normal((3, 1))), tf.Variable(tf.random.normal((3, 4)))
    x, y = tf.random.normal((1, 3)), tf.random.normal((1, 4))

    def step():
        gain = x @ advantage  # culprit
        q = x @ value + gain - tf.reduce_mean(gain, axis=0, keepdims=True)  # culprit
        return tf.reduce_mean(tf.square(q - y))

    return step, (), {"wrt": {"value": value, "advantage": advantage}}
