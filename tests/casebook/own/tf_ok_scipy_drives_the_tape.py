"""SciPy's L-BFGS assigns the weights and receives loss and gradient as arrays."""

import numpy as np
import tensorflow as tf
from scipy import optimize

EXPECT = {"kind": [], "parameters": {"w": "flowing"}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable([0.0, 0.0], dtype=tf.float64), tf.random.normal((6, 2), dtype=tf.float64)

    def value_and_gradient(point):
        w.assign(point)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.linalg.matvec(x, w) - 1.0))
        return loss.numpy(), tape.gradient(loss, w).numpy()

    return lambda: optimize.minimize(value_and_gradient, np.ones(2), jac=True, method="L-BFGS-B"), (), {"wrt": {"w": w}}
