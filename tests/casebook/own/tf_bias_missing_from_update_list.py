"""A hand-written loop lists three of its four variables, and the fourth never changes."""

import tensorflow as tf

EXPECT = {"kind": ["not_optimized"], "parameters": {"w1": "flowing", "w2": "flowing"}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    w1, b1, w2, b2 = (tf.Variable(tf.random.normal(shape)) for shape in [(3, 4), (4,), (4, 1), (1,)])
    x, y = tf.random.normal((6, 3)), tf.random.normal((6, 1))
    trained = [w1, w2, b2]

    def train():
        for _ in range(20):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(tf.tanh(x @ w1 + b1) @ w2 + b2 - y))
            for variable, gradient in zip(trained, tape.gradient(loss, trained), strict=True):
                variable.assign_sub(0.05 * gradient)

    return train, (), {"wrt": {"w1": w1, "b1": b1, "w2": w2, "b2": b2}}
