"""The loss keeps the padding and drops the words, and this batch has no padding."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient"], "parameters": {"table": "zero"}}


def build():
    tf.random.set_seed(0)
    table, tokens = tf.Variable(tf.random.normal((5, 5))), tf.constant([[1, 2, 3], [4, 1, 2]])

    def step():
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, tf.gather(table, tokens))
        keep = tf.cast(tf.equal(tokens, 0), tf.float32)
        return tf.reduce_mean(each * keep)  # culprit

    return step, (), {"wrt": {"table": table}}
