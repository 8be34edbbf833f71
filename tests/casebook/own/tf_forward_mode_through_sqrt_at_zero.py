"""A Jacobian-vector product is NaN where a speed is zero."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_backward", "nonfinite_forward"], "parameters": {}, "own_backward": True}


def build():
    w, velocity = tf.Variable([1.0, 2.0]), tf.constant([[0.0, 0.0], [1.0, 0.5]])

    def step():
        with tf.autodiff.ForwardAccumulator(w, tf.ones(2)) as forward:
            speed = tf.sqrt(tf.reduce_sum(tf.square(w * velocity), axis=1))  # culprit
        return forward.jvp(speed)

    return step, (), {"wrt": {"w": w}}
