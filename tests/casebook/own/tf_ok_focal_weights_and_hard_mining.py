"""A loss is weighted by its own detached size, and a comparison keeps the harder half."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}}


def build():
    tf.random.set_seed(0)
    w, x, y = tf.Variable(tf.random.normal((3, 4))), tf.random.normal((8, 3)), tf.range(8) % 4

    def step():
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(y, x @ w)
        hard = tf.cast(each >= tf.sort(each)[4], tf.float32)
        weight = tf.stop_gradient(1.0 - tf.exp(-each))
        return tf.reduce_sum(hard * weight * each) / tf.reduce_sum(hard) / float(tf.reduce_max(each))

    return step, (), {"wrt": {"w": w}}
