"""A running baseline, kept as a Python float, is subtracted from each later loss."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 1))), tf.random.normal((5, 3))

    def train():
        baseline = 0.0
        for _ in range(5):
            with tf.GradientTape() as tape:
                error = tf.reduce_mean(tf.square(x @ w - 1.0))
                loss = error / (1.0 + baseline)
            w.assign_sub(0.1 * tape.gradient(loss, w))
            baseline = 0.9 * baseline + 0.1 * float(error)

    return train, (), {"wrt": {"w": w}}
