"""A custom loss overwrites its label with the prediction."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["zero_gradient"], "parameters": {"dense": "zero"}, "own_backward": True}


def loss(truth, guess):
    guess = tf.reshape(guess, [-1])  # culprit
    truth = tf.reshape(guess, [-1])  # culprit
    return tf.reduce_mean(tf.square(truth - guess))  # culprit


def build():
    keras.utils.set_random_seed(0)
    dense = layers.Dense(1)
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile("sgd", loss)
    x = np.random.randn(4, 3).astype("float32")
    return lambda: model.train_on_batch(x, x[:, :1]), (), {"wrt": {"dense": dense.kernel}}
