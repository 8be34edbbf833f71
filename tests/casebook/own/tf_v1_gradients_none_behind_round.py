"""A TF1 script fetches tf.gradients through a rounding, and run rejects the None."""

import tensorflow as tf

EXPECT = {"kind": ["non_differentiable"], "parameters": {}, "own_backward": True, "raises": "TypeError"}


def build():
    v1 = tf.compat.v1

    def script():
        with tf.Graph().as_default(), v1.Session() as session:
            x, w = v1.placeholder(tf.float32, (2,)), tf.Variable([1.2, 0.4])
            votes = tf.round(w * x)  # culprit
            gradients = tf.gradients(tf.reduce_sum(tf.square(votes - 3.0)), [w])
            session.run(v1.global_variables_initializer())
            session.run(gradients, {x: [2.0, 1.0]})

    return script, (), {"wrt": None}
