"""A TF1 graph with a while loop, a cond, a default placeholder and an accuracy beside its cost."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}}


def build():
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        x, training = v1.placeholder(tf.float32, (None, 2)), v1.placeholder_with_default(True, ())
        w = tf.Variable([[0.9, 0.2], [-0.3, 0.7]])
        _, state = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x))
        state = tf.cond(training, lambda: tf.nn.dropout(state, 0.1, seed=1), lambda: state)
        cost = tf.reduce_mean(tf.square(state - 0.5))
        tf.reduce_mean(tf.cast(tf.argmax(state, 1), tf.float32), name="accuracy")
        session = v1.Session()
        session.run(v1.global_variables_initializer())
    return cost, (), {"wrt": {"w": w}, "inputs": {x: [[2.0, 1.0], [0.5, -1.0]]}, "session": session}
