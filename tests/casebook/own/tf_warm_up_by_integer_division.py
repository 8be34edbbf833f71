"""An auxiliary loss is weighted by step // warm_up, which is zero."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient"], "parameters": {"main": "flowing", "auxiliary": "zero"}}


def build():
    tf.random.set_seed(0)
    main, auxiliary = tf.Variable(tf.random.normal((3, 1))), tf.Variable(tf.random.normal((3, 3)))
    x, count = tf.random.normal((6, 3)), tf.Variable(400, trainable=False)

    def step():
        weight = tf.cast(count // 1000, tf.float32)
        rebuilt = tf.reduce_mean(tf.square(x @ auxiliary - x))
        return tf.reduce_mean(tf.square(x @ main - 1.0)) + weight * rebuilt  # culprit

    return step, (), {"wrt": {"main": main, "auxiliary": auxiliary}}
