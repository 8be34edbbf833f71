"""A model makes a new Dense layer in each call, so the one that is trained is never used."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["unused", "not_optimized"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    kept, x, optimizer = layers.Dense(1), tf.random.normal((5, 3)), keras.optimizers.SGD()
    kept.build((None, 3))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(layers.Dense(1)(x) - 1.0))
        optimizer.apply(tape.gradient(loss, kept.trainable_weights), kept.trainable_weights)

    return step, (), {"wrt": {"kept": kept.kernel}}
