"""Transfer learning: the backbone is frozen on purpose and the head trains."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"head": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    backbone = keras.Sequential([keras.Input((4,)), layers.Dense(6, "relu"), layers.BatchNormalization()])
    backbone.trainable = False
    head = layers.Dense(1)
    model = keras.Sequential([keras.Input((4,)), backbone, head])
    model.compile("adam", "mae")
    data = tf.data.Dataset.from_tensor_slices((tf.random.normal((8, 4)), tf.random.normal((8, 1)))).batch(4)
    return lambda: model.fit(data, validation_data=data, verbose=0), (), {"wrt": {"head": head.kernel}}
