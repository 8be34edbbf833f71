"""w = w - rate * g turns the variable into a tensor, and the second iteration's gradient is None."""

import tensorflow as tf

EXPECT = {"kind": ["not_recorded", "left_graph"], "parameters": {}, "own_backward": True, "raises": "TypeError"}


def build():
    tf.random.set_seed(0)
    start = tf.Variable([0.5, -1.0])
    x, y = tf.random.normal((6, 2)), tf.random.normal((6,))

    def train():
        w = start
        for _ in range(50):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(tf.linalg.matvec(x, w) - y))
            w = w - 0.1 * tape.gradient(loss, w)  # culprit

    return train, (), {"wrt": {"w": start}}
