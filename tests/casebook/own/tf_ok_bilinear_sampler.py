"""A hand-written sampler floors its coordinates to index, and interpolates with the remainder."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"shift": "flowing"}}


def build():
    tf.random.set_seed(0)
    shift, signal = tf.Variable(0.3), tf.random.normal((8,))

    def step():
        where = tf.range(6.0) + shift
        left = tf.floor(where)
        index = tf.cast(left, tf.int32)
        sampled = (left + 1.0 - where) * tf.gather(signal, index) + (where - left) * tf.gather(signal, index + 1)
        return tf.reduce_mean(tf.square(sampled - signal[1:7]))

    return step, (), {"wrt": {"shift": shift}, "verify": True}
