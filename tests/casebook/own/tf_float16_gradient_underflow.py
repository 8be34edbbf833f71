"""Without loss scaling, a small loss's gradient rounds to zero on its way into float16."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient", "vanishing"], "parameters": {"w": "zero"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 2))), tf.random.normal((8, 3), dtype=tf.float16)

    def step():
        hidden = x @ tf.cast(w, tf.float16)
        out = tf.cast(hidden, tf.float32)  # culprit
        return 1e-9 * tf.reduce_mean(tf.square(out - 1.0))

    return step, (), {"wrt": {"w": w}}
