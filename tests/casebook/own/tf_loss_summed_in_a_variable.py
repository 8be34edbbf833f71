"""The loss is accumulated with assign_add."""

import keras
import tensorflow as tf

EXPECT = {"kind": ["left_graph"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    w, total = tf.Variable(tf.random.normal((3, 1))), tf.Variable(0.0, trainable=False)
    batches, optimizer = tf.random.normal((3, 4, 3)), keras.optimizers.SGD()

    def step():
        with tf.GradientTape() as tape:
            for x in batches:
                total.assign_add(tf.reduce_mean(tf.square(x @ w - 1.0)))  # culprit
            loss = total / 3.0
        optimizer.apply([tape.gradient(loss, w)], [w])

    return step, (), {"wrt": {"w": w}}
