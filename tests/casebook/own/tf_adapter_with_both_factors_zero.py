"""Both factors of a low-rank adapter start at zero, so neither can leave it."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient"], "parameters": {"down": "zero", "up": "zero"}}


def build():
    tf.random.set_seed(0)
    base, x = tf.random.normal((4, 4)), tf.random.normal((5, 4))
    down, up = tf.Variable(tf.zeros((4, 2))), tf.Variable(tf.zeros((2, 4)))

    def step():
        change = x @ down @ up  # culprit
        return tf.reduce_mean(tf.square(x @ base + change - x))

    return step, (), {"wrt": {"down": down, "up": up}}
