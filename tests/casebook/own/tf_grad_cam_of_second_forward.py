"""Grad-CAM asks for the gradient of a feature map that came from a separate call."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["unused", "not_recorded"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    conv = layers.Conv2D(2, 3, activation="tanh")
    model = keras.Sequential([keras.Input((5, 5, 1)), conv, layers.GlobalAveragePooling2D(), layers.Dense(2)])
    image = tf.random.uniform((1, 5, 5, 1))

    def step():
        with tf.GradientTape() as tape:
            maps = conv(image)
            score = model(image)[:, 0]
        return tf.reduce_mean(tape.gradient(score, maps), axis=(0, 1, 2))

    return step, (), {"wrt": None}
