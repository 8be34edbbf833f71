"""A learned frequency passes through math.cos."""

import math

import tensorflow as tf

EXPECT = {"kind": ["left_graph"], "parameters": {"frequency": "none", "amplitude": "flowing"}}


def build():
    frequency, amplitude = tf.Variable(1.3), tf.Variable(0.7)

    def wave(t):
        return amplitude * math.cos(frequency * t)  # culprit

    return (
        lambda: tf.add_n([tf.square(wave(t) - 0.2) for t in (0.5, 1.0, 1.5)]),
        (),
        {"wrt": {"frequency": frequency, "amplitude": amplitude}},
    )
