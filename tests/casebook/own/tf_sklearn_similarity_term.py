"""A diversity penalty from scikit-learn changes the printed loss and nothing else."""

import keras
import tensorflow as tf
from keras import layers
from sklearn import metrics

EXPECT = {"kind": ["left_graph"], "parameters": {"encoder": "flowing", "head": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    encoder, head = layers.Dense(4, "tanh"), layers.Dense(1)
    x, y = tf.random.normal((6, 3)), tf.random.normal((6, 1))

    def step():
        code = encoder(x)
        fit = tf.reduce_mean(tf.square(head(code) - y))
        alike = metrics.pairwise.cosine_similarity(code)  # culprit
        return fit + 0.5 * tf.reduce_mean(tf.square(alike))

    step()
    return step, (), {"wrt": {"encoder": encoder.kernel, "head": head.kernel}}
