"""A hand-written RMS norm squares activations of a few hundred in float16."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"w": "nonfinite"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.uniform((4, 4), 0.5, 1.0)), tf.fill((2, 4), 150.0)

    def step():
        hidden = tf.cast(x @ w, tf.float16)
        power = tf.reduce_mean(tf.square(hidden), axis=-1, keepdims=True)  # culprit
        return tf.cast(tf.reduce_mean(hidden * hidden / power), tf.float32)  # culprit

    return step, (), {"wrt": {"w": w}}
