"""A learned attention span only sets the length of a mask."""

import tensorflow as tf

EXPECT = {"kind": ["non_differentiable"], "parameters": {"span": "none", "w": "flowing"}}


def build():
    tf.random.set_seed(0)
    span, w, x = tf.Variable(2.5), tf.Variable(tf.random.normal((5,))), tf.random.normal((3, 5))

    def step():
        mask = tf.sequence_mask(span, 5, dtype=tf.float32)  # culprit
        return tf.reduce_mean(tf.square(tf.reduce_sum(mask * w * x, axis=1) - 1.0))

    return step, (), {"wrt": {"span": span, "w": w}}
