"""A Lambda layer closes over a variable, which the model does not own."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["not_optimized"], "parameters": {"dense": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    gain, dense = tf.Variable(1.5), layers.Dense(1)
    model = keras.Sequential([keras.Input((3,)), dense, layers.Lambda(lambda out: gain * out)])
    model.compile("sgd", "mse")
    x = np.random.randn(4, 3).astype("float32")
    return lambda: model.fit(x, x[:, :1], verbose=0), (), {"wrt": {"dense": dense.kernel, "gain": gain}}
