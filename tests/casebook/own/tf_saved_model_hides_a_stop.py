"""A loaded SavedModel was exported with a stop after its first layer."""

import tempfile

import tensorflow as tf

EXPECT = {"kind": ["stop_gradient"], "parameters": {"lower": ["none", "zero"], "upper": "flowing"}}


class Exported(tf.Module):
    def __init__(self):
        self.lower, self.upper = tf.Variable(tf.random.normal((3, 4))), tf.Variable(tf.random.normal((4, 1)))

    @tf.function(input_signature=[tf.TensorSpec((None, 3))])
    def __call__(self, x):
        return tf.stop_gradient(tf.tanh(x @ self.lower)) @ self.upper  # culprit


def build():
    tf.random.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(Exported(), folder)
        loaded = tf.saved_model.load(folder)
    x = tf.random.normal((5, 3))

    def step():
        out = loaded(x)  # culprit
        return tf.reduce_mean(tf.square(out - 1.0))

    return step, (), {"wrt": {"lower": loaded.lower, "upper": loaded.upper}}
