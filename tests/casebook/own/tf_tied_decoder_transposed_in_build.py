"""A tied autoencoder transposes the encoder's kernel once, when it is built."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["not_recorded", "unused"], "parameters": {"kernel": "none", "bias": "flowing"}}


class Decoder(layers.Layer):
    def __init__(self, kernel):
        super().__init__()
        self.tied = tf.transpose(kernel)
        self.bias = self.add_weight(shape=(4,), initializer="zeros")

    def call(self, code):
        return code @ self.tied + self.bias


def build():
    keras.utils.set_random_seed(0)
    kernel = tf.Variable(tf.random.normal((4, 2)))
    decoder, code, x = Decoder(kernel), tf.random.normal((5, 2)), tf.random.normal((5, 4))
    return lambda: tf.reduce_mean(tf.square(decoder(code) - x)), (), {"wrt": {"kernel": kernel, "bias": decoder.bias}}
