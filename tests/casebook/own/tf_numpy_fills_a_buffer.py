"""Per-step outputs are stored into a preallocated NumPy array."""

import numpy as np
import tensorflow as tf

EXPECT = {"kind": ["left_graph"], "parameters": {"cell": "none", "head": "flowing"}}


def build():
    tf.random.set_seed(0)
    cell, head, x = (
        tf.Variable(tf.random.normal((3, 3))),
        tf.Variable(tf.random.normal((3, 1))),
        tf.random.normal((4, 3)),
    )

    def step():
        states = np.zeros((4, 3), "float32")
        for t in range(4):
            states[t] = tf.tanh(tf.linalg.matvec(cell, x[t]))  # culprit
        return tf.reduce_mean(tf.square(tf.matmul(states, head) - 1.0))

    return step, (), {"wrt": {"cell": cell, "head": head}}
