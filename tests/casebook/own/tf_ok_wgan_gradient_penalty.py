"""A WGAN-GP step: a nested tape, two optimizers, and a critic whose last bias cancels."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"maker": "flowing", "critic": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    maker = keras.Sequential([keras.Input((2,)), layers.Dense(6, "tanh"), layers.Dense(3)])
    critic = keras.Sequential([keras.Input((3,)), layers.Dense(6, "leaky_relu"), layers.Dense(1)])
    maker_opt, critic_opt = keras.optimizers.Adam(), keras.optimizers.Adam()
    real = tf.random.normal((4, 3), 1.0)

    def step():
        fake = maker(tf.random.normal((4, 2)))
        with tf.GradientTape() as tape:
            mixed = real + tf.random.uniform((4, 1)) * (fake - real)
            with tf.GradientTape() as inner:
                inner.watch(mixed)
                score = critic(mixed)
            penalty = tf.reduce_mean(tf.square(tf.norm(inner.gradient(score, mixed), axis=1) - 1.0))
            loss = tf.reduce_mean(critic(fake)) - tf.reduce_mean(critic(real)) + 10.0 * penalty
        critic_opt.apply(tape.gradient(loss, critic.trainable_weights), critic.trainable_weights)
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(critic(maker(tf.random.normal((4, 2)))))
        maker_opt.apply(tape.gradient(loss, maker.trainable_weights), maker.trainable_weights)

    return step, (), {"wrt": {"maker": maker.layers[0].kernel, "critic": critic.layers[0].kernel}}
