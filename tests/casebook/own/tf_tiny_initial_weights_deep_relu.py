"""Ten ReLU layers start from weights of deviation 0.01, and every gradient is minute."""

import tensorflow as tf

EXPECT = {"kind": ["vanishing"], "parameters": {"first": "flowing", "last": "flowing"}}


def build():
    tf.random.set_seed(0)
    weights = [tf.Variable(0.01 * tf.random.normal((16, 16))) for _ in range(10)]
    head, offset = tf.Variable(tf.random.normal((16, 1))), tf.Variable(0.0)
    x, y = tf.random.normal((8, 16)), tf.random.normal((8, 1))

    def step():
        hidden = x
        for weight in weights:
            hidden = tf.nn.relu(hidden @ weight)  # culprit
        return tf.reduce_mean(tf.square(hidden @ head + offset - y))

    return step, (), {"wrt": {"first": weights[0], "last": weights[-1], "offset": offset}}
