"""An L2 penalty over all weights includes biases that are still zero."""

import keras
import numpy as np
from keras import layers

EXPECT = {"kind": [], "parameters": {"kernel": "flowing", "bias": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    dense = layers.Dense(2, kernel_regularizer="l2", bias_regularizer="l2", activity_regularizer="l1")
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile("rmsprop", "huber")
    x = np.random.randn(6, 3).astype("float32")
    return (
        lambda: model.fit(x, x[:, :2], sample_weight=np.arange(6.0), verbose=0),
        (),
        {"wrt": {"kernel": dense.kernel, "bias": dense.bias}},
    )
