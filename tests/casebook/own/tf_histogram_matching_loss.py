"""A loss compares histograms of generated and real values."""

import tensorflow as tf

EXPECT = {"kind": ["non_differentiable"], "parameters": {"maker": "none"}}


def build():
    tf.random.set_seed(0)
    maker, noise = tf.Variable(tf.random.normal((2, 8))), tf.random.normal((4, 2))

    def step():
        counts = tf.histogram_fixed_width(tf.sigmoid(noise @ maker), [0.0, 1.0], nbins=4)  # culprit
        share = counts / tf.reduce_sum(counts)
        return tf.reduce_sum(tf.square(tf.cast(share, tf.float32) - 0.25))

    return step, (), {"wrt": {"maker": maker}}
