"""A domain classifier sits behind a deliberate gradient reversal."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"shared": "flowing", "domain": "flowing"}}


@tf.custom_gradient
def reverse(x):
    return tf.identity(x), lambda upstream: -upstream


def build():
    tf.random.set_seed(0)
    shared, task, domain = (tf.Variable(tf.random.normal(shape)) for shape in [(3, 4), (4, 1), (4, 1)])
    x = tf.random.normal((6, 3))

    def step():
        code = tf.tanh(x @ shared)
        return tf.reduce_mean(tf.square(code @ task - 1.0)) + tf.reduce_mean(tf.nn.softplus(reverse(code) @ domain))

    return step, (), {"wrt": {"shared": shared, "task": task, "domain": domain}}
