"""A precision of zero over zero is returned beside the loss; an unused table row holds NaN."""

import keras
import numpy as np
import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"table": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    rows = np.random.randn(5, 1).astype("float32") - 5.0
    rows[3] = np.nan
    table, truth = tf.Variable(rows), tf.constant([[1.0], [0.0], [1.0]])

    def step():
        logits = tf.gather(table, [0, 1, 4])
        called = tf.cast(logits > 0.0, tf.float32)
        precision = tf.reduce_sum(called * truth) / tf.reduce_sum(called)
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(truth, logits)), precision

    return step, (), {"wrt": {"table": table}}
