"""An actor is trained through critic.predict, and its optimizer finds no gradients."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["left_graph"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    actor = keras.Sequential([keras.Input((3,)), layers.Dense(2, "tanh")])
    critic = keras.Sequential([keras.Input((5,)), layers.Dense(4, "tanh"), layers.Dense(1)])
    states, optimizer = tf.random.normal((4, 3)), keras.optimizers.Adam()

    def step():
        with tf.GradientTape() as tape:
            pairs = tf.concat([states, actor(states)], axis=1)
            value = critic.predict(pairs, verbose=0)  # culprit
            loss = -tf.reduce_mean(value)
        optimizer.apply(tape.gradient(loss, actor.trainable_weights), actor.trainable_weights)

    return step, (), {"wrt": {"actor": actor.layers[0].kernel}}
