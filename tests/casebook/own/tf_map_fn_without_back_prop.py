"""A per-row transform is mapped with back_prop=False."""

import tensorflow as tf

EXPECT = {"kind": ["stop_gradient"], "parameters": {"w": "none", "head": "flowing"}}


def build():
    tf.random.set_seed(0)
    w, head, x = (
        tf.Variable(0.3 * tf.random.normal((3, 3))),
        tf.Variable(tf.random.normal((3, 1))),
        tf.random.normal((4, 3)),
    )

    @tf.function
    def step():
        state = tf.map_fn(lambda row: tf.tanh(tf.linalg.matvec(w, row)), x, back_prop=False)  # culprit
        return tf.reduce_mean(tf.square(state @ head - 1.0))

    return step, (), {"wrt": {"w": w, "head": head}}
