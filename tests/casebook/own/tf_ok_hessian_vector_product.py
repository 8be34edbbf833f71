"""Forward over reverse mode gives a Hessian-vector product."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}, "own_backward": True}


def build():
    w, x = tf.Variable([0.5, -0.3]), tf.constant([[1.0, 2.0], [3.0, 0.5]])

    def step():
        with tf.autodiff.ForwardAccumulator(w, tf.constant([1.0, 0.0])) as forward:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.tanh(tf.linalg.matvec(x, w)) ** 2)
            gradient = tape.gradient(loss, w)
        return forward.jvp(gradient)

    return step, (), {"wrt": {"w": w}}
