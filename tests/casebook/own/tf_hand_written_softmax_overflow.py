"""A contrastive loss exponentiates similarities at a low temperature; Inf over Inf is NaN."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"w": "nonfinite"}}


def build():
    tf.random.set_seed(0)
    w, x = tf.Variable(tf.random.normal((3, 4))), tf.random.normal((4, 3))

    def step():
        code = tf.math.l2_normalize(x @ w, axis=1)
        weight = tf.exp(tf.matmul(code, code, transpose_b=True) / 0.01)  # culprit
        share = weight / tf.reduce_sum(weight, axis=1, keepdims=True)
        return -tf.reduce_mean(tf.linalg.diag_part(share))

    return step, (), {"wrt": {"w": w}}
