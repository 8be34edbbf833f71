"""A Gaussian likelihood takes np.exp of its log-scale head, which then never learns."""

import keras
import numpy as np
import tensorflow as tf

EXPECT = {"kind": ["left_graph"], "parameters": {"mean": "flowing", "scale": "none"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    mean, scale = tf.Variable(tf.random.normal((3, 1))), tf.Variable(0.1 * tf.random.normal((3, 1)))
    x, y = tf.random.normal((8, 3)), tf.random.normal((8, 1))
    optimizer = keras.optimizers.Adam()

    def step():
        with tf.GradientTape() as tape:
            sigma = np.exp(x @ scale)  # culprit
            loss = tf.reduce_mean(0.5 * tf.square((y - x @ mean) / sigma) + tf.math.log(sigma))
        optimizer.apply_gradients(zip(tape.gradient(loss, [mean, scale]), [mean, scale], strict=True))

    return step, (), {"wrt": {"mean": mean, "scale": scale}}
