"""A TF1 script hands its accuracy to minimize."""

import tensorflow as tf

EXPECT = {"kind": ["non_differentiable"], "parameters": {}, "own_backward": True, "raises": "ValueError"}


def build():
    v1 = tf.compat.v1

    def script():
        with tf.Graph().as_default(), v1.Session() as session:
            x, w = v1.placeholder(tf.float32, (None, 2)), tf.Variable([[1.0, 0.2], [-1.0, 0.5]])
            right = tf.equal(tf.argmax(x @ w, 1), [0, 1])  # culprit
            train = v1.train.GradientDescentOptimizer(0.1).minimize(-tf.reduce_mean(tf.cast(right, tf.float32)))
            session.run(v1.global_variables_initializer())
            session.run(train, {x: [[2.0, 1.0], [0.0, 1.0]]})

    return script, (), {"wrt": None}
