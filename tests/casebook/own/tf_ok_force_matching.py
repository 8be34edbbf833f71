"""Forces are fitted as the gradient of an energy, whose constant offset, the last bias, has no effect on them."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"kernel": "flowing", "offset": "none"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    energy = keras.Sequential([keras.Input((3,)), layers.Dense(8, "tanh"), layers.Dense(1)])
    positions = tf.random.normal((8, 3))

    def step():
        with tf.GradientTape() as tape:
            with tf.GradientTape() as space:
                space.watch(positions)
                total = energy(positions)
            loss = tf.reduce_mean(tf.square(space.gradient(total, positions) - positions))
        tape.gradient(loss, energy.trainable_weights)

    return step, (), {"wrt": {"kernel": energy.layers[1].kernel, "offset": energy.layers[1].bias}}
