"""A branch that does not run holds an op without a derivative; only the compiled step raises."""

import tensorflow as tf

EXPECT = {
    "kind": ["mode_mismatch", "no_gradient_defined"],
    "parameters": {},
    "own_backward": True,
    "raises": "StagingError",
}


def build():
    w, x, wrap = tf.Variable([0.4, 1.3]), tf.constant([1.0, 2.0]), tf.Variable(False, trainable=False)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            phase = w * x
            if wrap:
                phase = tf.truncatemod(phase, 1.0)  # culprit
            loss = tf.reduce_sum(tf.square(phase))
        return tape.gradient(loss, [w])

    return step, (), {"wrt": {"w": w}}
