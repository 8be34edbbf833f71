"""A hard Gumbel sample with dropout and a straight-through gradient, compared with finite differences."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"logits": "flowing", "values": "flowing"}}


def build():
    tf.random.set_seed(0)
    logits, values = tf.Variable(tf.random.normal((4, 3))), tf.Variable(tf.random.normal((3, 2)))

    def step():
        soft = tf.nn.softmax(logits - tf.math.log(-tf.math.log(tf.random.uniform((4, 3), 1e-6))))
        hard = tf.one_hot(tf.argmax(soft, axis=1), 3)
        sample = soft + tf.stop_gradient(hard - soft)
        return tf.reduce_mean(tf.square(tf.nn.dropout(sample @ values, 0.25) - 1.0))

    return step, (), {"wrt": {"logits": logits, "values": values}, "verify": True}
