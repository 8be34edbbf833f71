"""Only the image is optimised, through a trainable network that is meant to stay fixed."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"image": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    features = keras.Sequential([keras.Input((5, 5, 1)), layers.Conv2D(3, 3, activation="tanh")])
    image, goal = tf.Variable(tf.random.uniform((1, 5, 5, 1))), features(tf.random.uniform((1, 5, 5, 1)))
    optimizer = keras.optimizers.Adam(0.02)

    def train():
        for _ in range(10):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(features(image) - goal)) + 0.01 * tf.image.total_variation(image)[0]
            optimizer.apply([tape.gradient(loss, image)], [image])
            image.assign(tf.clip_by_value(image, 0.0, 1.0))

    return train, (), {"wrt": {"image": image}}
