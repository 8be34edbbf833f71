"""The prediction is made just before the tape opens; only the loss is inside it."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["not_recorded"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "relu"), layers.Dense(2)])
    x, y, optimizer = tf.random.normal((4, 3)), tf.constant([0, 1, 1, 0]), keras.optimizers.Adam()

    def step():
        logits = model(x, training=True)  # culprit
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step, (), {"wrt": {"first": model.layers[0].kernel}}
