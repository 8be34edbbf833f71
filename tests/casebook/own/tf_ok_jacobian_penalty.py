"""A contractive autoencoder penalises its batch Jacobian."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"encoder": "flowing", "decoder": "flowing"}}


def build():
    tf.random.set_seed(0)
    encoder, decoder, x = (
        tf.Variable(tf.random.normal((3, 2))),
        tf.Variable(tf.random.normal((2, 3))),
        tf.random.normal((4, 3)),
    )

    def step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            code = tf.sigmoid(x @ encoder)
        return tf.reduce_mean(tf.square(code @ decoder - x)) + tf.reduce_mean(tf.square(tape.batch_jacobian(code, x)))

    return step, (), {"wrt": {"encoder": encoder, "decoder": decoder}}
