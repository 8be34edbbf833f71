"""A diagonal recurrence multiplies its state by a learned decay of 1.7, forty times."""

import tensorflow as tf

EXPECT = {"kind": ["exploding"], "parameters": {"decay": "flowing"}}


def build():
    decay = tf.Variable([0.6, 1.7, -0.8])

    def step():
        state = tf.ones(3)
        for _ in range(40):
            state = state * decay  # culprit
        return tf.reduce_sum(state)

    return step, (), {"wrt": {"decay": decay}}
