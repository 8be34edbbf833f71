"""A linear recurrence with a spectral radius of 1.5 runs for sixty steps."""

import keras
import tensorflow as tf

EXPECT = {"kind": ["exploding"], "parameters": {"recurrent": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    recurrent = tf.Variable(1.5 * keras.initializers.Orthogonal()((4, 4)))
    inputs = tf.random.normal((60, 2, 4))

    def step():
        state = tf.zeros((2, 4))
        for x in inputs:
            state = state @ recurrent + x  # culprit
        return tf.reduce_mean(tf.abs(state))

    return step, (), {"wrt": {"recurrent": recurrent}}
