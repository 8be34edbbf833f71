"""An F1 term built from thresholded predictions adds nothing to the cross-entropy's gradient."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["non_differentiable"], "parameters": {"dense": "flowing"}}


def loss(truth, probability):
    called = tf.cast(probability > 0.5, tf.float32)  # culprit
    f1 = 2.0 * tf.reduce_sum(called * truth) / (tf.reduce_sum(called + truth) + 1e-7)
    return tf.reduce_mean(keras.losses.binary_crossentropy(truth, probability)) + (1.0 - f1)


def build():
    keras.utils.set_random_seed(0)
    dense = layers.Dense(1, "sigmoid")
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile("sgd", loss)
    x, y = tf.random.normal((12, 3)), tf.constant([[0.0], [1.0]] * 6)
    return model, (x, y), {"wrt": {"dense": dense.kernel}}
