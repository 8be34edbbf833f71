"""A positive scale is computed once from its raw variable, before any step."""

import keras
import tensorflow as tf

EXPECT = {"kind": ["not_recorded", "unused"], "parameters": {"raw": "none", "centre": "flowing"}, "own_backward": True}


class Normal(tf.Module):
    def __init__(self):
        self.centre, self.raw = tf.Variable(0.2), tf.Variable(0.5)
        self.scale = tf.nn.softplus(self.raw)

    def cost(self, x):
        return tf.reduce_mean(0.5 * tf.square((x - self.centre) / self.scale) + tf.math.log(self.scale))


def build():
    keras.utils.set_random_seed(0)
    normal, x, optimizer = Normal(), tf.random.normal((16,), 1.0, 2.0), keras.optimizers.Adam()

    def step():
        with tf.GradientTape() as tape:
            loss = normal.cost(x)
        optimizer.apply_gradients(zip(tape.gradient(loss, normal.variables), normal.variables, strict=True))

    return step, (), {"wrt": {"raw": normal.raw, "centre": normal.centre}}
