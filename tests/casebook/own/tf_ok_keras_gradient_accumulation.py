"""Keras accumulates four batches before it updates anything."""

import keras
import numpy as np
from keras import layers

EXPECT = {"kind": [], "parameters": {"dense": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(gradient_accumulation_steps=4, use_ema=True, global_clipnorm=1.0), "mse")
    x = np.random.randn(16, 3).astype("float32")
    return lambda: model.fit(x, x[:, :1], batch_size=2, verbose=0), (), {"wrt": {"dense": model.layers[0].kernel}}
