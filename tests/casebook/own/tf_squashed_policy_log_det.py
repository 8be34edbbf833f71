"""A tanh-squashed policy corrects its log-probability with log(1 - a**2), and tanh has reached one."""

import keras
import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"mean": "nonfinite"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    mean, states = tf.Variable([[6.0], [5.0]]), tf.constant([[1.0, 1.0], [0.1, -0.1]])
    optimizer = keras.optimizers.Adam()

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            action = tf.tanh(states @ mean)
            correction = tf.math.log(1.0 - action**2)  # culprit
            loss = -tf.reduce_mean(correction)
        optimizer.apply([tape.gradient(loss, mean)], [mean])

    return step, (), {"wrt": {"mean": mean}}
