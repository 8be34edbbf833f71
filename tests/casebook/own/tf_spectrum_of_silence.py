"""A magnitude spectrum is taken by hand from a complex transform of a silent frame."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"gain": "nonfinite"}}


def build():
    tf.random.set_seed(0)
    gain, frames = tf.Variable(tf.ones(8)), tf.concat([tf.zeros((1, 8)), tf.random.normal((2, 8))], axis=0)

    def step():
        spectrum = tf.signal.rfft(gain * frames)
        size = tf.sqrt(tf.math.real(spectrum * tf.math.conj(spectrum)))  # culprit
        return tf.reduce_mean(tf.square(size - 1.0))

    return step, (), {"wrt": {"gain": gain}}
