"""An encoder sets the first state of a contracting recurrence, and the loss reads only the last."""

import keras
import tensorflow as tf

EXPECT = {"kind": ["vanishing"], "parameters": {"encoder": "flowing", "recurrent": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    encoder, recurrent = (
        tf.Variable(tf.random.normal((3, 4))),
        tf.Variable(0.6 * keras.initializers.Orthogonal()((4, 4))),
    )
    context, inputs = tf.random.normal((2, 3)), 0.3 * tf.random.normal((45, 2, 4))

    def step():
        states = tf.scan(lambda state, x: tf.tanh(state @ recurrent + x), inputs, context @ encoder)  # culprit
        return tf.reduce_mean(tf.square(states[-1] - 0.5))

    return step, (), {"wrt": {"encoder": encoder, "recurrent": recurrent}}
