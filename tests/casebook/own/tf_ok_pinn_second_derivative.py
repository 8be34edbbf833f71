"""A physics-informed loss takes u'' with two nested tapes, one of them persistent."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"first": "flowing", "last": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.Input((1,)), layers.Dense(8, "tanh"), layers.Dense(1)])
    x, optimizer = tf.linspace([0.0], [1.0], 8), keras.optimizers.Adam()

    def step():
        with tf.GradientTape() as tape:
            with tf.GradientTape(persistent=True) as space:
                space.watch(x)
                u = net(x)
                slope = space.gradient(u, x)
            bend = space.gradient(slope, x)
            loss = tf.reduce_mean(tf.square(bend + tf.sin(x))) + tf.reduce_sum(tf.square(u[-1] - 1.0))
        optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)

    return step, (), {"wrt": {"first": net.layers[0].kernel, "last": net.layers[1].kernel}}
