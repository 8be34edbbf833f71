"""A hypernetwork writes its output into a layer with set_weights."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["left_graph"], "parameters": {"hyper": "none"}}


def build():
    keras.utils.set_random_seed(0)
    hyper, task = tf.Variable(tf.random.normal((2, 3))), tf.constant([[1.0, -0.5]])
    main = layers.Dense(1, use_bias=False)
    main.build((None, 3))
    x, y = tf.random.normal((6, 3)), tf.random.normal((6, 1))

    def step():
        made = tf.transpose(task @ hyper)
        main.set_weights([made])  # culprit
        return tf.reduce_mean(tf.square(main(x) - y))

    return step, (), {"wrt": {"hyper": hyper}}
