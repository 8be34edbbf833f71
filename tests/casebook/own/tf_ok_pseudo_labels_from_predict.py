"""Confident predictions, taken with predict and NumPy, serve as labels for the same model."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"dense": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    model, optimizer = keras.Sequential([keras.Input((3,)), layers.Dense(3)]), keras.optimizers.SGD()
    x = np.random.randn(8, 3).astype("float32")

    def step():
        labels = model.predict(x, verbose=0).argmax(axis=1)
        with tf.GradientTape() as tape:
            logits = model(x + tf.random.normal(x.shape, stddev=0.1))
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            print(f"loss {loss:.3f}, accuracy {np.mean(logits.numpy().argmax(1) == labels)}")
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step, (), {"wrt": {"dense": model.layers[0].kernel}}
