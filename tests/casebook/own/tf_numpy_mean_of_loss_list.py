"""The losses of three heads are averaged with np.mean and wrapped in a tensor again."""

import keras
import numpy as np
import tensorflow as tf

EXPECT = {"kind": ["left_graph"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    heads = [tf.Variable(tf.random.normal((3, 1))) for _ in range(3)]
    x, optimizer = tf.random.normal((5, 3)), keras.optimizers.SGD()

    def step():
        with tf.GradientTape() as tape:
            each = [tf.reduce_mean(tf.square(x @ head - 1.0)) for head in heads]
            loss = tf.convert_to_tensor(np.mean(each))  # culprit
        optimizer.apply(tape.gradient(loss, heads), heads)

    return step, (), {"wrt": {"heads": heads[0]}}
