"""A tf_keras model decodes its classes in a Lambda layer before the loss."""

import numpy as np
import tensorflow as tf
import tf_keras

EXPECT = {"kind": ["non_differentiable"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def decode(scores):
    return tf.cast(tf.argmax(scores, axis=-1), tf.float32)[:, None]  # culprit


def build():
    tf_keras.utils.set_random_seed(0)
    dense = tf_keras.layers.Dense(3, "softmax")
    model = tf_keras.Sequential([tf_keras.Input((4,)), dense, tf_keras.layers.Lambda(decode)])
    model.compile("sgd", "mse")
    x, y = np.random.randn(6, 4).astype("float32"), np.arange(6, dtype="float32") % 3
    return lambda: model.fit(x, y, verbose=0), (), {"wrt": {"dense": dense.kernel}}
