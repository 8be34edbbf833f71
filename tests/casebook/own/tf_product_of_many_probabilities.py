"""A likelihood multiplies eighty probabilities, and the product underflows."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient", "vanishing"], "parameters": {"w": "zero"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable([0.1, -0.2]), tf.random.normal((80, 2))

    def step():
        each = 0.2 * tf.sigmoid(tf.linalg.matvec(x, w))
        return -tf.reduce_prod(each)  # culprit

    return step, (), {"wrt": {"w": w}}
