"""The TensorFlow workloads: each gives a function that computes a loss, and the weights."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import tensorflow as tf
from keras import layers


def resnet(batch=4):
    model = keras.applications.ResNet50(weights=None, input_shape=(128, 128, 3), classes=10)
    return _classifier_loss(model, tf.random.uniform((batch, 128, 128, 3)), tf.range(batch) % 10)


def transformer():
    tokens = keras.Input((64,), dtype="int32")
    x = layers.Embedding(1000, 128)(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32, dropout=0.1)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    batch = tf.random.uniform((8, 64), 0, 1000, tf.int32)
    return _classifier_loss(keras.Model(tokens, layers.Dense(1000, "softmax")(x)), batch, batch)


def unrolled_rnn(steps=200, cut_at=None):
    weights = [tf.Variable(tf.random.normal((32, 32), stddev=0.15)) for _ in range(2)]
    sequence = tf.unstack(tf.random.normal((steps, 8, 32)))

    def loss():
        state = tf.zeros((8, 32))
        for number, x in enumerate(sequence):
            state = tf.tanh(x @ weights[0] + (tf.stop_gradient(state) if number == cut_at else state) @ weights[1])
        return tf.reduce_mean(state * state)

    return loss, weights


def plain_step(loss, weights):
    with tf.GradientTape() as tape:
        value = loss()
    return tape.gradient(value, weights)


def _classifier_loss(model, x, y):
    objective = keras.losses.SparseCategoricalCrossentropy()
    return lambda: objective(y, model(x, training=True)), model.trainable_weights
