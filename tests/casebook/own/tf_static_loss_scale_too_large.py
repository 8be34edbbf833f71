"""A fixed loss scale overflows float16 in the backward pass."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"w": "nonfinite"}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 2))), tf.random.normal((4, 3), dtype=tf.float16)

    def step():
        with tf.GradientTape() as tape:
            hidden = x @ tf.cast(w, tf.float16)
            out = tf.cast(hidden, tf.float32)  # culprit
            scaled = 2.0**24 * tf.reduce_mean(tf.square(out - 3.0))  # culprit
        w.assign_sub(0.01 * tape.gradient(scaled, w) / 2.0**24)

    return step, (), {"wrt": {"w": w}}
