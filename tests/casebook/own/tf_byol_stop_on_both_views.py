"""A self-supervised loss stops the gradient on the target view and, by mistake, on the predictor's input."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["stop_gradient"], "parameters": {"encoder": "none", "predictor": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    encoder, predictor = layers.Dense(4, "tanh"), layers.Dense(4)
    one, other = tf.random.normal((5, 3)), tf.random.normal((5, 3))

    def step():
        goal = tf.stop_gradient(encoder(other))
        guess = predictor(keras.ops.stop_gradient(encoder(one)))  # culprit
        return tf.reduce_mean(tf.square(guess - goal))

    step()
    return step, (), {"wrt": {"encoder": encoder.kernel, "predictor": predictor.kernel}}
