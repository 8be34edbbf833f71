"""Predictions are stored while acting, and a later tape computes the loss from the stored tensors."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["not_recorded"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    policy, optimizer = keras.Sequential([keras.Input((2,)), layers.Dense(2)]), keras.optimizers.Adam()
    states = tf.random.normal((4, 1, 2))

    def episode():
        memory = []
        for state in states:
            memory.append(tf.nn.log_softmax(policy(state))[0, 0])  # culprit
        with tf.GradientTape() as tape:
            loss = -tf.reduce_sum(tf.stack(memory) * [1.0, 0.9, 0.8, 0.7])
        optimizer.apply(tape.gradient(loss, policy.trainable_weights), policy.trainable_weights)

    return episode, (), {"wrt": {"policy": policy.layers[0].kernel}}
