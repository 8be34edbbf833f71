"""A Sequential of twenty sigmoid layers, trained by fit."""

import keras
import numpy as np
from keras import layers

EXPECT = {"kind": ["vanishing"], "parameters": {"first": "flowing", "last": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(6, "sigmoid") for _ in range(20)]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.random.randn(8, 4).astype("float32")
    return lambda: model.train_on_batch(x, x[:, :1]), (), {"wrt": {"first": stack[0].kernel, "last": stack[-1].kernel}}
