"""A pretrained encoder's pooler is computed and dropped, and the user has said so."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"body": "flowing", "pooler": "none"}}


def build():
    tf.random.set_seed(0)
    body, pooler, x = (
        tf.Variable(tf.random.normal((3, 4))),
        tf.Variable(tf.random.normal((4, 4))),
        tf.random.normal((5, 3)),
    )

    def encode():
        hidden = tf.tanh(x @ body)
        return hidden, tf.tanh(hidden[:1] @ pooler)

    return (
        lambda: tf.reduce_mean(tf.square(encode()[0] - 0.5)),
        (),
        {"wrt": {"body": body, "pooler": pooler}, "ignore": "pool*"},
    )
