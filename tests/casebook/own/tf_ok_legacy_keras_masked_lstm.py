"""A tf_keras LSTM over padded sequences, trained with train_on_batch."""

import numpy as np
import tf_keras

EXPECT = {"kind": [], "parameters": {"table": "flowing", "head": "flowing"}, "own_backward": True}


def build():
    tf_keras.utils.set_random_seed(0)
    table, head = tf_keras.layers.Embedding(7, 3, mask_zero=True), tf_keras.layers.Dense(1, "sigmoid")
    model = tf_keras.Sequential([tf_keras.Input((4,)), table, tf_keras.layers.LSTM(3), head])
    model.compile("sgd", "binary_crossentropy", metrics=["accuracy"], run_eagerly=True)
    x, y = np.array([[1, 2, 0, 0], [3, 4, 5, 6]]), np.array([[0.0], [1.0]])
    return lambda: model.train_on_batch(x, y), (), {"wrt": {"table": table.embeddings, "head": head.kernel}}
