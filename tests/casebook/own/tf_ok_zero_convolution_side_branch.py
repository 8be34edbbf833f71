"""A side network joins the trunk through a convolution that starts at zero."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"side": "zero", "join": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    side, join = layers.Conv2D(2, 3, padding="same", activation="silu"), layers.Conv2D(2, 1, kernel_initializer="zeros")
    trunk = layers.Conv2D(2, 3, padding="same")
    image, hint = tf.random.normal((2, 4, 4, 2)), tf.random.normal((2, 4, 4, 1))

    def step():
        return tf.reduce_mean(tf.square(trunk(image) + join(side(hint)) - image))

    step()
    return step, (), {"wrt": {"side": side.kernel, "join": join.kernel}}
