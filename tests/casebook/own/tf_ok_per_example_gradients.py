"""Per-example gradients are taken in map_fn, clipped and applied."""

import keras
import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    w, x, optimizer = tf.Variable(tf.random.normal((3,))), tf.random.normal((4, 3)), keras.optimizers.SGD()

    def one(row):
        with tf.GradientTape() as tape:
            loss = tf.square(tf.reduce_sum(row * w) - 1.0)
        return tf.clip_by_norm(tape.gradient(loss, w), 1.0)

    return lambda: optimizer.apply([tf.reduce_mean(tf.map_fn(one, x), axis=0)], [w]), (), {"wrt": {"w": w}}
