"""A step that works eagerly logs its loss with .numpy() and is then compiled."""

import tensorflow as tf

EXPECT = {
    "kind": ["mode_mismatch", "forward_error"],
    "parameters": {},
    "own_backward": True,
    "raises": "AttributeError",
}


def build():
    w, x, history = tf.Variable([0.4, 1.3]), tf.constant([1.0, 2.0]), []

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(w * x))
        history.append(loss.numpy())  # culprit
        w.assign_sub(0.1 * tape.gradient(loss, w))

    return step, (), {"wrt": {"w": w}}
