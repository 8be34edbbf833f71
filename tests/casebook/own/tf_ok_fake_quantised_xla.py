"""Quantisation-aware weights and dropout in a step compiled with XLA."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"w": "flowing"}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(0.3 * tf.random.normal((3, 8))), tf.random.normal((6, 3))

    @tf.function(jit_compile=True)
    def step():
        with tf.GradientTape() as tape:
            coarse = tf.quantization.fake_quant_with_min_max_args(w, -1.0, 1.0)
            loss = tf.reduce_mean(tf.square(tf.nn.dropout(x @ coarse, 0.2) - 1.0))
        w.assign_sub(0.1 * tape.gradient(loss, w))
        return loss

    return step, (), {"wrt": {"w": w}, "verify": True}
