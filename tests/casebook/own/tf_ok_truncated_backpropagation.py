"""The recurrent state is carried from one chunk's tape to the next, which cuts it on purpose."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"cell": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    cell, chunks, optimizer = layers.GRUCell(3), tf.random.normal((4, 3, 2, 3)), keras.optimizers.Adam()
    cell.build((2, 3))

    def train():
        state = [tf.zeros((2, 3))]
        for chunk in chunks:
            with tf.GradientTape() as tape:
                loss = 0.0
                for x in chunk:
                    out, state = cell(x, state)
                    loss += tf.reduce_mean(tf.square(out - x))
            optimizer.apply(tape.gradient(loss, cell.trainable_weights), cell.trainable_weights)

    return train, (), {"wrt": {"cell": cell.kernel}}
