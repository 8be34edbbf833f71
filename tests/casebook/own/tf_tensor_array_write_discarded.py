"""The result of TensorArray.write is dropped inside tf.function, so the loop's outputs are zeros."""

import tensorflow as tf

EXPECT = {"kind": ["mode_mismatch", "unused"], "parameters": {"cell": ["none", "zero"], "head": "zero"}}


def build():
    tf.random.set_seed(0)
    cell, head = tf.Variable(tf.random.normal((3, 3))), tf.Variable(tf.random.normal((3, 1)))
    x = tf.random.normal((4, 2, 3))

    @tf.function
    def step():
        outputs = tf.TensorArray(tf.float32, size=4, element_shape=(2, 3))
        for t in tf.range(4):
            outputs.write(t, tf.tanh(x[t] @ cell))
        return tf.reduce_mean(tf.square(outputs.stack() @ head - 1.0))

    return step, (), {"wrt": {"cell": cell, "head": head}}
