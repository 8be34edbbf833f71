"""A tape that watches nothing by itself is told of the head, and asked about both layers."""

import tensorflow as tf

EXPECT = {"kind": ["not_recorded"], "parameters": {"body": "none", "head": "flowing"}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    body, head, x = (
        tf.Variable(tf.random.normal((3, 4))),
        tf.Variable(tf.random.normal((4, 1))),
        tf.random.normal((5, 3)),
    )

    def step():
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(head)
            loss = tf.reduce_mean(tf.square(tf.tanh(x @ body) @ head - 1.0))
        return tape.gradient(loss, [body, head])

    return step, (), {"wrt": {"body": body, "head": head}}
