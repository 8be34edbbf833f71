"""Gradients of four micro-batches are summed in variables, clipped, then applied."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {"first": "flowing", "last": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(5, "gelu"), layers.Dense(1)])
    sums = [tf.Variable(tf.zeros(w.shape), trainable=False) for w in model.trainable_weights]
    data, optimizer, history = tf.random.normal((4, 2, 3)), keras.optimizers.AdamW(), []

    def step():
        for x in data:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - x[:, :1])) / 4
            history.append(float(loss))
            for total, part in zip(sums, tape.gradient(loss, model.trainable_weights), strict=True):
                total.assign_add(part)
        optimizer.apply(tf.clip_by_global_norm(sums, 1.0)[0], model.trainable_weights)

    return step, (), {"wrt": {"first": model.layers[0].kernel, "last": model.layers[1].kernel}}
