"""Mixed precision with Keras's dynamic loss scale, trained by fit."""

import keras
import numpy as np
from keras import layers

EXPECT = {"kind": [], "parameters": {"first": "flowing", "last": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    first, last = layers.Dense(8, "relu", dtype="mixed_float16"), layers.Dense(3, dtype="float32")
    model = keras.Sequential([keras.Input((4,)), first, last])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, y = np.random.randn(32, 4).astype("float32"), np.arange(32) % 3
    return lambda: model.fit(x, y, batch_size=16, verbose=0), (), {"wrt": {"first": first.kernel, "last": last.kernel}}
