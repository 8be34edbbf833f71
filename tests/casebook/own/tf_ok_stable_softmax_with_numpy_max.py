"""The shift that stabilises a log-sum-exp is taken in NumPy and added back."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 4))), tf.random.normal((5, 3))

    def step():
        logits = x @ w
        top = logits.numpy().max(axis=1)
        total = tf.math.log(tf.reduce_sum(tf.exp(logits - top[:, None]), axis=1)) + top
        return tf.reduce_mean(total - logits[:, 0])

    return step, (), {"wrt": {"w": w}}
