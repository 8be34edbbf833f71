"""A causal model's first output is used instead of its last, so the recurrence gets nothing."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["zero_gradient"], "parameters": {"recurrent": "zero", "inputs": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    rnn, x = layers.SimpleRNN(3, return_sequences=True), tf.random.normal((2, 4, 3))

    def step():
        return tf.reduce_mean(tf.square(rnn(x)[:, 0] - 0.5))

    step()
    return step, (), {"wrt": {"recurrent": rnn.cell.recurrent_kernel, "inputs": rnn.cell.kernel}}
