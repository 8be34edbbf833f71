"""A learned threshold is only compared, in a Python if."""

import tensorflow as tf

EXPECT = {"kind": ["non_differentiable", "left_graph", "unused"], "parameters": {"threshold": "none", "w": "flowing"}}


def build():
    threshold, w, x = tf.Variable(0.1), tf.Variable([0.5, 0.7]), tf.constant([1.0, 2.0])

    def step():
        score = tf.reduce_sum(w * x)
        if score > threshold:  # culprit
            return tf.square(score - 1.0)
        return tf.square(score)

    return step, (), {"wrt": {"threshold": threshold, "w": w}}
