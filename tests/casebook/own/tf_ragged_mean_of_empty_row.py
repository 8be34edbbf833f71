"""One document has no words, and its mean embedding is zero over zero."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"head": "nonfinite"}}


def build():
    tf.random.set_seed(0)
    table, head = tf.Variable(tf.random.normal((6, 3))), tf.Variable(tf.random.normal((3, 1)))
    documents = tf.ragged.constant([[1, 2], [], [5, 0, 3]])

    def step():
        words = tf.gather(table, documents)
        pooled = tf.reduce_mean(words, axis=1)  # culprit
        return tf.reduce_mean(tf.square(pooled @ head - 1.0))

    return step, (), {"wrt": {"table": table, "head": head}}
