"""An L2 penalty is computed from get_weights, which returns arrays."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["left_graph"], "parameters": {"kernel": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    dense, x = layers.Dense(2), tf.random.normal((5, 3))

    def step():
        fit = tf.reduce_mean(tf.square(dense(x) - 1.0))
        decay = tf.add_n([tf.nn.l2_loss(w) for w in dense.get_weights()])  # culprit
        return fit + 0.1 * decay

    step()
    return step, (), {"wrt": {"kernel": dense.kernel}}
