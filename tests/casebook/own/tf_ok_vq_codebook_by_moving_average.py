"""A quantiser's codebook is updated by assignment, and the encoder by a straight-through gradient."""

import keras
import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"encoder": "flowing", "decoder": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    encoder, decoder = tf.Variable(tf.random.normal((3, 2))), tf.Variable(tf.random.normal((2, 3)))
    book, x, optimizer = (
        tf.Variable(tf.random.normal((4, 2)), trainable=False),
        tf.random.normal((8, 3)),
        keras.optimizers.Adam(),
    )

    def step():
        with tf.GradientTape() as tape:
            z = x @ encoder
            pick = tf.one_hot(tf.argmin(tf.reduce_sum(tf.square(z[:, None] - book), axis=-1), axis=1), 4)
            book.assign(
                0.9 * book + 0.1 * tf.matmul(pick, z, transpose_a=True) / (tf.reduce_sum(pick, 0)[:, None] + 1e-3)
            )
            near = pick @ book
            rebuilt = (z + tf.stop_gradient(near - z)) @ decoder
            loss = tf.reduce_mean(tf.square(rebuilt - x)) + 0.25 * tf.reduce_mean(tf.square(z - near))
        optimizer.apply(tape.gradient(loss, [encoder, decoder]), [encoder, decoder])

    return step, (), {"wrt": {"encoder": encoder, "decoder": decoder}}
