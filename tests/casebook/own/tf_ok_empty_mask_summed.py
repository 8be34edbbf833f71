"""A detector's batch has no positive box, and its box term is an empty sum."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 5))), tf.random.normal((6, 3))
    positive = tf.zeros(6, tf.bool)

    def step():
        out = x @ w
        boxes = tf.boolean_mask(out[:, 1:], positive)
        box_loss = tf.math.divide_no_nan(tf.reduce_sum(tf.abs(boxes)), tf.cast(tf.size(boxes), tf.float32))
        return tf.reduce_mean(tf.nn.softplus(out[:, 0])) + box_loss

    return step, (), {"wrt": {"w": w}}
