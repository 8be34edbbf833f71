"""Per-sample losses are collected as Python floats and averaged again."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["left_graph"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "relu"), layers.Dense(1)])
    x, y = tf.random.normal((4, 3)), tf.random.normal((4, 1))
    optimizer = keras.optimizers.SGD()

    def step():
        with tf.GradientTape() as tape:
            out = model(x)
            each = []
            for row in range(4):
                error = tf.reduce_sum(tf.square(out[row] - y[row]))
                each.append(float(error))  # culprit
            loss = tf.reduce_mean(tf.convert_to_tensor(each))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step, (), {"wrt": {"first": model.layers[0].kernel}}
