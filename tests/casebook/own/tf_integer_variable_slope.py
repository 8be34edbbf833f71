"""A slope was initialised with 2 rather than 2.0 and is cast to float where it is used."""

import tensorflow as tf

EXPECT = {"kind": ["non_differentiable"], "parameters": {"slope": "none", "offset": "flowing"}, "own_backward": True}


def build():
    slope, offset, x = tf.Variable(2), tf.Variable(0.5), tf.constant([1.0, 2.0, 3.0])

    def step():
        with tf.GradientTape() as tape:
            line = tf.cast(slope, tf.float32) * x + offset  # culprit
            loss = tf.reduce_mean(tf.square(line - 3.0 * x))
        return tape.gradient(loss, [slope, offset])

    return step, (), {"wrt": {"slope": slope, "offset": offset}}
