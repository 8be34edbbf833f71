"""One head is cut by a rounding, and another takes the root of zero."""

import tensorflow as tf

EXPECT = {"kind": ["non_differentiable", "nonfinite_backward"], "parameters": {"count": "none", "size": "nonfinite"}}


def build():
    count, size, x = tf.Variable([1.4, 2.2]), tf.Variable([1.0, 2.0]), tf.constant([0.0, 1.0])

    def step():
        whole = tf.cast(tf.cast(count, tf.int32), tf.float32)  # culprit
        root = tf.sqrt(size * x)  # culprit
        return tf.reduce_sum(tf.square(whole - 3.0)) + tf.reduce_sum(root)

    return step, (), {"wrt": {"count": count, "size": size}}
