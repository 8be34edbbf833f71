"""A derivative is asked with respect to a column that was sliced beside the network's input."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["unused", "not_recorded"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    net, points = (
        keras.Sequential([keras.Input((2,)), layers.Dense(4, "tanh"), layers.Dense(1)]),
        tf.random.uniform((5, 2)),
    )

    def step():
        with tf.GradientTape() as tape:
            tape.watch(points)
            time = points[:, :1]
            u = net(points)
        return tf.reduce_mean(tf.square(tape.gradient(u, time)))

    return step, (), {"wrt": {"first": net.layers[0].kernel}}
