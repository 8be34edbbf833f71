"""One step trains three task heads in turn, each with its own tape and optimizer."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"trunk": "flowing", "last": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    trunk, heads = layers.Dense(4, "tanh"), [layers.Dense(1) for _ in range(3)]
    x, optimizers = tf.random.normal((5, 3)), [keras.optimizers.Adam() for _ in heads]
    for head in heads:
        head(trunk(x))

    def train():
        for _ in range(10):
            for head, optimizer in zip(heads, optimizers, strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(head(trunk(x)) - 1.0))
                weights = trunk.trainable_weights + head.trainable_weights
                optimizer.apply(tape.gradient(loss, weights), weights)

    return train, (), {"wrt": {"trunk": trunk.kernel, "last": heads[2].kernel}}
