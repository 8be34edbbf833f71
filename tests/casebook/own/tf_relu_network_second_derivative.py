"""A physics-informed ReLU network has a second derivative of zero, so its residual trains nothing."""

import tensorflow as tf

EXPECT = {"kind": ["zero_gradient"], "parameters": {"first": "zero"}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    first, last = tf.Variable(tf.random.normal((1, 6))), tf.Variable(tf.random.normal((6, 1)))
    x = tf.linspace([-1.0], [1.0], 6)

    def step():
        with tf.GradientTape() as tape:
            with tf.GradientTape() as outer:
                outer.watch(x)
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    u = tf.nn.relu(x @ first + 0.1) @ last
                slope = inner.gradient(u, x)
            loss = tf.reduce_mean(tf.square(outer.gradient(slope, x) + tf.sin(x)))
        return tape.gradient(loss, [first], unconnected_gradients="zero")

    return step, (), {"wrt": {"first": first}}
