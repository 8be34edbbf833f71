"""A graph convolution normalises by degree, and one node has no neighbours."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"w": "flowing"}}


def build():
    tf.random.set_seed(0)
    edges = tf.SparseTensor([[0, 1], [1, 0]], [1.0, 1.0], (3, 3))
    w, x = tf.Variable(tf.random.normal((2, 2))), tf.random.normal((3, 2))

    def step():
        scale = tf.math.rsqrt(tf.sparse.reduce_sum(edges, axis=1, keepdims=True))  # culprit
        return tf.reduce_mean(tf.square(scale * tf.sparse.sparse_dense_matmul(edges, x @ w)))

    return step, (), {"wrt": {"w": w}}
