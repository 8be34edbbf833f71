"""A rotation matrix is put together with np.array from tensors."""

import numpy as np
import tensorflow as tf

EXPECT = {"kind": ["left_graph"], "parameters": {"angle": "none", "shift": "flowing"}}


def build():
    tf.random.set_seed(0)
    angle, shift, points = tf.Variable(0.3), tf.Variable([0.1, 0.2]), tf.random.normal((5, 2))

    def step():
        c, s = tf.cos(angle), tf.sin(angle)
        rotation = np.array([[c, -s], [s, c]])  # culprit
        return tf.reduce_mean(tf.square(points @ rotation + shift - points[:, ::-1]))

    return step, (), {"wrt": {"angle": angle, "shift": shift}}
