"""A top-1 router is trained by its gate value and by a balancing term that counts argmax choices."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"router": "flowing", "experts": "flowing"}}


def build():
    tf.random.set_seed(0)
    router, experts, x = (
        tf.Variable(tf.random.normal((3, 4))),
        tf.Variable(tf.random.normal((3, 4))),
        tf.random.normal((8, 3)),
    )

    def step():
        gates = tf.nn.softmax(x @ router)
        chosen = tf.one_hot(tf.argmax(gates, axis=1), 4)
        out = tf.reduce_sum(chosen * gates * (x @ experts), axis=1)
        balance = 4.0 * tf.reduce_sum(tf.reduce_mean(chosen, 0) * tf.reduce_mean(gates, 0))
        return tf.reduce_mean(tf.square(out - 1.0)) + 0.01 * balance

    return step, (), {"wrt": {"router": router, "experts": experts}}
