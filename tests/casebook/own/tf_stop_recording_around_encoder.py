"""The tape is paused for logging, and the encoder's call has slipped into the paused block."""

import keras
import tensorflow as tf

EXPECT = {
    "kind": ["not_recorded", "stop_gradient"],
    "parameters": {"encoder": "none", "head": "flowing"},
    "own_backward": True,
}


def build():
    keras.utils.set_random_seed(0)
    encoder, head = tf.Variable(tf.random.normal((3, 4))), tf.Variable(tf.random.normal((4, 1)))
    x, optimizer, seen = tf.random.normal((5, 3)), keras.optimizers.SGD(), []

    def step():
        with tf.GradientTape() as tape:
            with tape.stop_recording():  # culprit
                code = tf.tanh(x @ encoder)  # culprit
                seen.append(tf.reduce_max(code))
            loss = tf.reduce_mean(tf.square(code @ head - 1.0))
        optimizer.apply(tape.gradient(loss, [encoder, head]), [encoder, head])

    return step, (), {"wrt": {"encoder": encoder, "head": head}}
