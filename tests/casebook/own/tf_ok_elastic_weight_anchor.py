"""A penalty pulls the weights toward a copy of themselves that was taken before training."""

import keras
import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    w, x, optimizer = tf.Variable(tf.random.normal((3, 1))), tf.random.normal((5, 3)), keras.optimizers.SGD()
    anchor = tf.identity(w)

    def train():
        for _ in range(5):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(x @ w - 1.0)) + tf.reduce_sum(tf.square(w - anchor))
            optimizer.apply([tape.gradient(loss, w)], [w])

    return train, (), {"wrt": {"w": w}}
