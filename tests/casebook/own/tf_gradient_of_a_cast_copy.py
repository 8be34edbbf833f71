"""The gradient is asked of a float64 copy of the input, made after the forward pass."""

import tensorflow as tf

EXPECT = {"kind": ["unused", "not_recorded"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    w, x = tf.Variable([0.5, 0.2]), tf.constant([1.0, 2.0])

    def step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = tf.reduce_sum(tf.tanh(w * x))
        return tf.square(tape.gradient(out, tf.cast(x, tf.float64)))

    return step, (), {"wrt": None}
