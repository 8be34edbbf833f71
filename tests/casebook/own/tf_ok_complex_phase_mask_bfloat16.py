"""A phase mask acts in the Fourier domain, and a bfloat16 head reads the intensity."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"phase": "flowing", "head": "flowing"}}


def build():
    tf.random.set_seed(0)
    phase, head = tf.Variable(tf.random.normal((4, 4))), tf.Variable(tf.random.normal((4, 1)))
    field = tf.cast(tf.random.uniform((4, 4)), tf.complex64)

    def step():
        image = tf.signal.ifft2d(tf.signal.fft2d(field) * tf.exp(tf.complex(0.0, phase)))
        out = tf.cast(tf.abs(image), tf.bfloat16) @ tf.cast(head, tf.bfloat16)
        return tf.reduce_mean(tf.square(tf.cast(out, tf.float32) - 1.0))

    return step, (), {"wrt": {"phase": phase, "head": head}, "verify": True}
