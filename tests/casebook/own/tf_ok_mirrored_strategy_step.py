"""A step runs under a distribution strategy."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        model, optimizer = keras.Sequential([keras.Input((3,)), layers.Dense(1)]), keras.optimizers.SGD()
    x = tf.random.normal((4, 3))

    def replica_step():
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(tf.square(model(x) - 1.0))
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
        )

    return lambda: strategy.run(replica_step), (), {"wrt": {"dense": model.layers[0].kernel}}
