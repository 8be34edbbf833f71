"""In a TF1 graph, a Poisson loss takes the log of a rectified rate."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"w": ["nonfinite", "flowing"]}}


def build():
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        x, w = v1.placeholder(tf.float32, (None, 2)), tf.Variable([[1.0], [-1.0]])
        rate = tf.nn.relu(x @ w)
        log_rate = v1.log(rate)  # culprit
        cost = tf.reduce_mean(rate - 2.0 * log_rate)
        session = v1.Session()
        session.run(v1.global_variables_initializer())
    return cost, (), {"wrt": {"w": w}, "inputs": {x: [[2.0, 1.0], [0.0, 1.0]]}, "session": session}
