"""py_function is differentiable, but this one leaves for SciPy in its body."""

import tensorflow as tf
from scipy import special

EXPECT = {"kind": ["left_graph", "backward_error"], "parameters": {}, "raises": "InvalidArgumentError"}


def bessel(z):
    return tf.constant(special.j0(z.numpy()))  # culprit


def build():
    tf.random.set_seed(0)
    inner, outer = tf.Variable(tf.random.normal((3, 4))), tf.Variable(tf.random.normal((4, 1)))
    x = tf.random.normal((5, 3))

    def step():
        wave = tf.py_function(bessel, [x @ inner], tf.float32)  # culprit
        return tf.reduce_mean(tf.square(wave @ outer - 1.0))

    return step, (), {"wrt": {"inner": inner, "outer": outer}}
