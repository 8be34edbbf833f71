"""A custom rule returns None for the scale, which was a constant when the rule was written."""

import tensorflow as tf

EXPECT = {
    "kind": ["stop_gradient", "non_differentiable", "no_gradient_defined", "wrong_gradient"],
    "parameters": {"w": "flowing", "scale": "none"},
}


@tf.custom_gradient
def scaled(x, scale):
    return x * scale, lambda upstream: (upstream * scale, None)  # culprit


def build():
    tf.random.set_seed(0)
    w, scale, x = tf.Variable(tf.random.normal((3, 2))), tf.Variable(1.5), tf.random.normal((4, 3))

    def step():
        out = scaled(x @ w, 1.0 * scale)  # culprit
        return tf.reduce_mean(tf.square(out - 1.0))

    return step, (), {"wrt": {"w": w, "scale": scale}}
