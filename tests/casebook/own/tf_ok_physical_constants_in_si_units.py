"""A diffusion constant of 1e-9 and a stiffness of 1e9 have gradients of very different sizes."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"diffusion": "flowing", "stiffness": "flowing"}}


def build():
    diffusion, stiffness = tf.Variable(1e-9), tf.Variable(2e9)
    times = tf.constant([1.0, 2.0, 3.0])

    def step():
        spread = tf.sqrt(2.0 * diffusion * times) * 1e4
        strain = 1e9 * times / stiffness
        return tf.reduce_mean(tf.square(spread - 1.0) + tf.square(strain - 2.0))

    return step, (), {"wrt": {"diffusion": diffusion, "stiffness": stiffness}}
