"""PPO takes the old log-probabilities and the advantages from the same networks before the tape opens."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"policy": "flowing", "value": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    policy, value = (keras.Sequential([keras.Input((3,)), layers.Dense(units)]) for units in (2, 1))
    states, actions, returns = tf.random.normal((8, 3)), tf.one_hot(tf.range(8) % 2, 2), tf.random.normal((8,))
    weights, optimizer = policy.trainable_weights + value.trainable_weights, keras.optimizers.Adam()

    def update():
        old = tf.reduce_sum(actions * tf.nn.log_softmax(policy(states)), axis=1)
        advantage = returns - value(states)[:, 0]
        for _ in range(3):
            with tf.GradientTape() as tape:
                ratio = tf.exp(tf.reduce_sum(actions * tf.nn.log_softmax(policy(states)), axis=1) - old)
                gain = tf.minimum(ratio * advantage, tf.clip_by_value(ratio, 0.8, 1.2) * advantage)
                loss = tf.reduce_mean(tf.square(returns - value(states)[:, 0])) - tf.reduce_mean(gain)
            optimizer.apply(tape.gradient(loss, weights), weights)

    return update, (), {"wrt": {"policy": policy.layers[0].kernel, "value": value.layers[0].kernel}}
