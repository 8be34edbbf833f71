"""The critic trains on every iteration and the generator on every fifth."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"critic": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    maker, critic = (keras.Sequential([keras.Input((3,)), layers.Dense(units, "tanh")]) for units in (3, 1))
    maker_opt, critic_opt, real = keras.optimizers.SGD(), keras.optimizers.SGD(), tf.random.normal((4, 3))

    def train():
        for count in range(1, 11):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(critic(maker(tf.random.normal((4, 3)))) - critic(real))
            critic_opt.apply(tape.gradient(loss, critic.trainable_weights), critic.trainable_weights)
            if count % 5 == 0:
                with tf.GradientTape() as tape:
                    loss = -tf.reduce_mean(critic(maker(tf.random.normal((4, 3)))))
                maker_opt.apply(tape.gradient(loss, maker.trainable_weights), maker.trainable_weights)

    return train, (), {"wrt": {"critic": critic.layers[0].kernel, "maker": maker.layers[0].kernel}}
