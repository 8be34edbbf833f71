"""A two-headed model is compiled with a loss for one head only."""

import keras
import numpy as np
from keras import layers

EXPECT = {"kind": ["unused"], "parameters": {"used": "flowing", "spare": "none"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    used, spare, x = layers.Dense(1, name="used"), layers.Dense(1, name="spare"), keras.Input((3,))
    model = keras.Model(x, {"used": used(x), "spare": spare(x)})
    model.compile("sgd", {"used": "mse"})
    data = np.random.randn(4, 3).astype("float32")
    return (
        lambda: model.fit(data, {"used": data[:, :1]}, verbose=0),
        (),
        {"wrt": {"used": used.kernel, "spare": spare.kernel}},
    )
