"""An adversarial example needs the gradient of an image that the tape was never told to watch."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["not_recorded"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    image = tf.random.uniform((1, 4))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits([1], model(image))
        return image + 0.1 * tf.sign(tape.gradient(loss, image))

    return step, (), {"wrt": {"image": image}}
