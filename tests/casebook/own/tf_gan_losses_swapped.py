"""The generator is differentiated on the loss of the real batch, which does not depend on it."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["unused"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    keras.utils.set_random_seed(0)
    maker, judge = (keras.Sequential([keras.Input((3,)), layers.Dense(units)]) for units in (3, 1))
    noise, real = tf.random.normal((4, 3)), tf.random.normal((4, 3))
    maker_opt, judge_opt = keras.optimizers.SGD(), keras.optimizers.SGD()

    def step():
        with tf.GradientTape(persistent=True) as tape:
            on_fake, on_real = judge(maker(noise)), judge(real)
            judge_loss = tf.reduce_mean(tf.nn.softplus(on_fake) + tf.nn.softplus(-on_real))
            maker_loss = tf.reduce_mean(tf.nn.softplus(-on_real))
        judge_opt.apply(tape.gradient(judge_loss, judge.trainable_weights), judge.trainable_weights)
        maker_opt.apply(tape.gradient(maker_loss, maker.trainable_weights), maker.trainable_weights)

    return step, (), {"wrt": {"maker": maker.layers[0].kernel, "judge": judge.layers[0].kernel}}
