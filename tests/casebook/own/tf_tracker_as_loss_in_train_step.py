"""A custom train_step differentiates the running loss tracker instead of the batch's loss."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["left_graph"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


class Model(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            self.tracker.update_state(tf.square(self(x) - y))  # culprit
            loss = self.tracker.result()
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def build():
    keras.utils.set_random_seed(0)
    model = Model([keras.Input((3,)), layers.Dense(1)])
    model.tracker = keras.metrics.Mean()
    model.compile("sgd")
    x = np.random.randn(4, 3).astype("float32")
    return lambda: model.fit(x, x[:, :1], verbose=0), (), {"wrt": {"dense": model.layers[0].kernel}}
