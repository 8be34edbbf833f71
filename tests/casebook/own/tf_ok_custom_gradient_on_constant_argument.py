"""A custom rule's only argument is data, so TensorFlow differentiates the ops inside it."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"gain": "flowing"}}


def build():
    gain, data = tf.Variable([0.6, 1.7]), tf.constant([1.0, 2.0])

    def step():
        scale = tf.exp(gain)

        @tf.custom_gradient
        def amplify(x):
            return x * scale, lambda upstream: upstream * scale

        return tf.reduce_sum(amplify(data))

    return step, (), {"wrt": {"gain": gain}}
