"""Plain tensors are rebound on every iteration and watched again."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    x, y = tf.random.normal((6, 2)), tf.random.normal((6,))

    def train():
        w = tf.zeros(2)
        for _ in range(50):
            with tf.GradientTape() as tape:
                tape.watch(w)
                loss = tf.reduce_mean(tf.square(tf.linalg.matvec(x, w) - y))
            w = w - 0.1 * tape.gradient(loss, w)

    return train, (), {"wrt": None}
