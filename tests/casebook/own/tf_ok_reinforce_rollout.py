"""REINFORCE samples integer actions, steps a Python environment with them, and trains on log-probabilities."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"policy": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    policy, optimizer = keras.Sequential([keras.Input((2,)), layers.Dense(3)]), keras.optimizers.Adam()

    def episode():
        position, chosen, rewards = 0.5, [], []
        with tf.GradientTape() as tape:
            for _ in range(5):
                logits = policy(tf.constant([[position, 1.0]]))
                action = int(tf.random.categorical(logits, 1)[0, 0])
                chosen.append(tf.nn.log_softmax(logits)[0, action])
                position += 0.3 * (action - 1)
                rewards.append(1.0 - abs(position))
            returns = np.cumsum(rewards[::-1])[::-1].astype("float32")
            loss = -tf.reduce_sum(tf.stack(chosen) * returns)
        optimizer.apply(tape.gradient(loss, policy.trainable_weights), policy.trainable_weights)

    return episode, (), {"wrt": {"policy": policy.layers[0].kernel}}
