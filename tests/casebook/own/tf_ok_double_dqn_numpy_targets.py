"""Double DQN builds its targets in NumPy from both networks, as it should."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"online": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    online, target = (keras.Sequential([keras.Input((3,)), layers.Dense(8, "tanh"), layers.Dense(2)]) for _ in range(2))
    now, later = np.random.randn(2, 6, 3).astype("float32")
    actions, rewards, optimizer = np.arange(6) % 2, np.ones(6, "float32"), keras.optimizers.Adam()

    def step():
        best = online(later).numpy().argmax(axis=1)
        goal = rewards + 0.9 * target(later).numpy()[np.arange(6), best]
        with tf.GradientTape() as tape:
            taken = tf.reduce_sum(online(now) * tf.one_hot(actions, 2), axis=1)
            loss = tf.reduce_mean(tf.square(goal - taken))
        optimizer.apply(tape.gradient(loss, online.trainable_weights), online.trainable_weights)

    return step, (), {"wrt": {"online": online.layers[0].kernel}}
