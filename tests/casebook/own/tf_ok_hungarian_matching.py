"""SciPy chooses which prediction meets which target; the gradient flows through the chosen pairs."""

import tensorflow as tf
from scipy import optimize

EXPECT = {"kind": [], "parameters": {"boxes": "flowing"}}


def build():
    tf.random.set_seed(0)
    boxes, queries, truth = tf.Variable(tf.random.normal((3, 2))), tf.random.normal((4, 3)), tf.random.normal((4, 2))

    def step():
        guess = queries @ boxes
        cost = tf.reduce_sum(tf.abs(guess[:, None] - truth[None]), axis=-1)
        rows, columns = optimize.linear_sum_assignment(cost.numpy())
        return tf.reduce_mean(tf.square(tf.gather(guess, rows) - tf.gather(truth, columns)))

    return step, (), {"wrt": {"boxes": boxes}}
