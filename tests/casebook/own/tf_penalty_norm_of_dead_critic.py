"""A gradient penalty takes the root of an input gradient that is zero for one sample."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"hidden": "nonfinite"}, "own_backward": True}


def build():
    hidden, out = tf.Variable([[1.0, 0.5], [0.5, 1.0]]), tf.Variable([[1.0], [-0.4]])
    x = tf.constant([[1.0, 2.0], [-1.0, -2.0]])

    def step():
        with tf.GradientTape() as tape:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = tf.square(tf.nn.relu(x @ hidden)) @ out
            size = tf.sqrt(tf.reduce_sum(tf.square(inner.gradient(score, x)), axis=1))  # culprit
            loss = tf.reduce_mean(tf.square(size - 1.0))
        return tape.gradient(loss, [hidden, out])

    return step, (), {"wrt": {"hidden": hidden}}
