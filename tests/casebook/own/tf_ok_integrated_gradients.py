"""An attribution method differentiates with respect to interpolated inputs, and trains nothing."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "relu"), layers.Dense(2, "softmax")])
    image = tf.random.uniform((1, 3))

    def explain():
        total = 0.0
        for share in (0.0, 0.5, 1.0):
            point = share * image
            with tf.GradientTape() as tape:
                tape.watch(point)
                score = model(point)[:, 0]
            total += tape.gradient(score, point)
        return total * image

    return explain, (), {"wrt": None}
