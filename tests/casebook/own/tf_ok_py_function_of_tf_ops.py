"""A py_function made of TensorFlow ops keeps its gradient; a numpy_function only prepares labels."""

import numpy as np
import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 2))), tf.random.normal((4, 3))

    @tf.function
    def step():
        labels = tf.numpy_function(np.tanh, [x[:, :2]], tf.float32)
        out = tf.py_function(lambda z: tf.sin(z) * z, [x @ w], tf.float32)
        return tf.reduce_mean(tf.square(out - labels))

    return step, (), {"wrt": {"w": w}}
