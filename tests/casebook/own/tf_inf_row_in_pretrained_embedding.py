"""One row of a pretrained table holds Inf, and the batch looks it up."""

import keras
import numpy as np
import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"head": "nonfinite"}}


def build():
    keras.utils.set_random_seed(0)
    vectors = np.random.randn(6, 3).astype("float32")
    vectors[4, 1] = np.inf
    table, head = tf.Variable(vectors), tf.Variable(tf.random.normal((3, 1)))

    def step():
        words = tf.nn.embedding_lookup(table, [[0, 4], [2, 1]])  # culprit
        flat = tf.reshape(words, (2, 6))
        score = flat @ tf.concat([head, head], axis=0)  # culprit
        return tf.reduce_mean(tf.square(score))

    return step, (), {"wrt": {"table": table, "head": head}}
