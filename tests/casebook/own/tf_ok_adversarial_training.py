"""An FGSM example is made with the sign of an input gradient, then trained on."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"dense": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    model, optimizer = keras.Sequential([keras.Input((4,)), layers.Dense(3)]), keras.optimizers.SGD()
    x, y = tf.random.uniform((6, 4)), tf.range(6) % 3
    cost = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def step():
        with tf.GradientTape() as probe:
            probe.watch(x)
            clean = cost(y, model(x))
        attacked = tf.clip_by_value(x + 0.1 * tf.sign(probe.gradient(clean, x)), 0.0, 1.0)
        with tf.GradientTape() as tape:
            loss = 0.5 * cost(y, model(x)) + 0.5 * cost(y, model(attacked))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step, (), {"wrt": {"dense": model.layers[0].kernel}}
