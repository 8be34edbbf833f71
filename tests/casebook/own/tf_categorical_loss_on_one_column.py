"""Categorical cross-entropy normalises a single sigmoid output to one."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["zero_gradient"], "parameters": {"dense": "zero"}}


def build():
    keras.utils.set_random_seed(0)
    dense = layers.Dense(1)
    x, y = tf.random.normal((6, 3)), tf.constant([[0.0], [1.0]] * 3)

    def step():
        probability = 0.98 * tf.sigmoid(dense(x)) + 0.01
        return tf.reduce_mean(keras.losses.categorical_crossentropy(y, probability))  # culprit

    step()
    return step, (), {"wrt": {"dense": dense.kernel}}
