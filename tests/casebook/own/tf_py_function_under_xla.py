"""A step with a py_function in it is handed to XLA."""

import tensorflow as tf

EXPECT = {
    "kind": ["mode_mismatch", "forward_error"],
    "parameters": {},
    "own_backward": True,
    "raises": "InvalidArgumentError",
}


def build():
    w, x = tf.Variable([0.4, 1.3]), tf.constant([1.0, 2.0])

    @tf.function(jit_compile=True)
    def step():
        with tf.GradientTape() as tape:
            bent = tf.py_function(tf.sin, [w * x], tf.float32)  # culprit
            loss = tf.reduce_sum(tf.square(bent))
        return tape.gradient(loss, [w])

    return step, (), {"wrt": {"w": w}}
