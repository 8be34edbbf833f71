"""The weights are nudged along their gradient, differentiated again, and put back."""

import keras
import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    w, x, optimizer = tf.Variable(tf.random.normal((3, 1))), tf.random.normal((5, 3)), keras.optimizers.SGD()

    def gradient():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ w - 1.0))
        return tape.gradient(loss, w)

    def step():
        nudge = 0.05 * tf.math.l2_normalize(gradient())
        w.assign_add(nudge)
        sharp = gradient()
        w.assign_sub(nudge)
        optimizer.apply([sharp], [w])

    return step, (), {"wrt": {"w": w}}
