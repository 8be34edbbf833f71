"""One query may attend to nothing, so its softmax is over minus infinity alone."""

import numpy as np
import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"w": "nonfinite"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 3))), tf.random.normal((3, 3))
    allowed = tf.constant([[False, False, False], [True, False, False], [True, True, False]])

    def step():
        scores = tf.where(allowed, x @ w, -np.inf)  # culprit
        attention = tf.nn.softmax(scores)  # culprit
        return tf.reduce_mean(tf.square(attention @ x @ w))

    return step, (), {"wrt": {"w": w}}
