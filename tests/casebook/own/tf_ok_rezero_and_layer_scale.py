"""One residual branch is gated by a scalar at zero, another by a layer scale of 1e-6."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"gate": "flowing", "scale": "flowing", "gated": "zero", "scaled": "flowing"}}


def build():
    tf.random.set_seed(0)
    gate, scale = tf.Variable(0.0), tf.Variable(tf.fill((4,), 1e-6))
    gated, scaled = tf.Variable(tf.random.normal((4, 4))), tf.Variable(tf.random.normal((4, 4)))
    x, y = tf.random.normal((6, 4)), tf.random.normal((6, 4))

    def step():
        hidden = x + gate * tf.tanh(x @ gated)
        hidden += scale * tf.nn.gelu(hidden @ scaled)
        return tf.reduce_mean(tf.square(hidden - y))

    return step, (), {"wrt": {"gate": gate, "scale": scale, "gated": gated, "scaled": scaled}}
