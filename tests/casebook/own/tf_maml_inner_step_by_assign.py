"""A meta-learned step size gets no gradient, because the inner step is an assignment."""

import tensorflow as tf

EXPECT = {"kind": ["left_graph"], "parameters": {"start": "none", "rate": "none"}}


def build():
    tf.random.set_seed(0)
    start, rate = tf.Variable([[0.3], [-0.2]]), tf.Variable(0.1)
    fast = tf.Variable(tf.zeros((2, 1)), trainable=False)
    support, query = tf.random.normal((5, 2)), tf.random.normal((5, 2))

    def step():
        with tf.GradientTape() as inner:
            adapt = tf.reduce_mean(tf.square(support @ start - 1.0))
        fast.assign(start - rate * inner.gradient(adapt, start))  # culprit
        return tf.reduce_mean(tf.square(query @ fast - 1.0))

    return step, (), {"wrt": {"start": start, "rate": rate}}
