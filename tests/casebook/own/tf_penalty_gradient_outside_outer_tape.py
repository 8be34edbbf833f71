"""A gradient penalty is taken before the critic's tape opens, so it constrains nothing."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["not_recorded"], "parameters": {"hidden": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    critic = keras.Sequential([keras.Input((3,)), layers.Dense(6, "tanh"), layers.Dense(1, use_bias=False)])
    real, fake, optimizer = tf.random.normal((4, 3), 1.0), tf.random.normal((4, 3)), keras.optimizers.Adam()

    def step():
        mixed = 0.5 * (real + fake)
        with tf.GradientTape() as inner:
            inner.watch(mixed)
            score = critic(mixed)  # culprit
        slope = inner.gradient(score, mixed)  # culprit
        penalty = tf.reduce_mean(tf.square(tf.norm(slope, axis=1) - 1.0))  # culprit
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(critic(fake)) - tf.reduce_mean(critic(real)) + 10.0 * penalty
        optimizer.apply(tape.gradient(loss, critic.trainable_weights), critic.trainable_weights)

    return step, (), {"wrt": {"hidden": critic.layers[0].kernel}}
