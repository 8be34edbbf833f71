"""A custom train_step runs a trainable teacher outside the tape and updates only the student."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"student": "flowing"}, "own_backward": True}


class Distiller(keras.Model):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = (keras.Sequential([keras.Input((4,)), layers.Dense(3)]) for _ in range(2))
        self.agreement = keras.metrics.CategoricalAccuracy()

    def call(self, x):
        return self.student(x)

    def train_step(self, x):
        soft = tf.nn.softmax(self.teacher(x) / 2.0)
        with tf.GradientTape() as tape:
            guess = tf.nn.softmax(self.student(x) / 2.0)
            loss = tf.reduce_mean(keras.losses.kl_divergence(soft, guess))
        weights = self.student.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        self.agreement.update_state(soft, guess)
        return {"loss": loss, "agreement": self.agreement.result()}


def build():
    keras.utils.set_random_seed(0)
    model, x = Distiller(), np.random.randn(8, 4).astype("float32")
    model.compile("adam")
    return (
        lambda: model.fit(x, batch_size=4, epochs=3, verbose=0),
        (),
        {"wrt": {"student": model.student.layers[0].kernel}},
    )
