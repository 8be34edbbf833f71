"""In a TF1 graph, a feature is computed by py_func."""

import numpy as np
import tensorflow as tf

EXPECT = {"kind": ["left_graph"], "parameters": {"inner": "none", "outer": "flowing"}}


def build():
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, (None, 2))
        inner, outer = (
            v1.get_variable("inner", initializer=[0.5, 0.7]),
            v1.get_variable("outer", initializer=[0.2, 0.9]),
        )
        feature = v1.py_func(np.sinc, [x * inner], tf.float32)  # culprit
        cost = tf.reduce_mean(tf.square(feature * outer - 1.0))
        session = v1.Session()
        session.run(v1.global_variables_initializer())
    return cost, (), {"wrt": {"inner": inner, "outer": outer}, "inputs": {x: [[2.0, 1.0]]}, "session": session}
