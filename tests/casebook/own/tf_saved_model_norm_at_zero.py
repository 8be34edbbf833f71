"""A loaded SavedModel takes the norm of a padded, all-zero row."""

import tempfile

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"w": "nonfinite"}}


class Exported(tf.Module):
    def __init__(self):
        self.w = tf.Variable(tf.random.normal((2, 3)))

    @tf.function(input_signature=[tf.TensorSpec((None, 2))])
    def length(self, x):
        return tf.sqrt(tf.reduce_sum(tf.square(x @ self.w), axis=1))  # culprit


def build():
    tf.random.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(Exported(), folder)
        loaded = tf.saved_model.load(folder)

    def step():
        return tf.reduce_mean(loaded.length(tf.constant([[1.0, 2.0], [0.0, 0.0]])))  # culprit

    return step, (), {"wrt": {"w": loaded.w}}
