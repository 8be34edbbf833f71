"""The hand-written derivative of a softplus overflows, though its value is computed safely."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"w": "nonfinite"}}


@tf.custom_gradient
def softplus(x):
    def rule(upstream):
        return upstream * tf.exp(x) / (1.0 + tf.exp(x))  # culprit

    return tf.nn.softplus(x), rule


def build():
    w, x = tf.Variable([60.0, 1.0]), tf.constant([2.0, 1.0])

    def step():
        return tf.reduce_mean(softplus(w * x))  # culprit

    return step, (), {"wrt": {"w": w}}
