"""An explicit Euler step is too large for a stiff system, inside a compiled while loop."""

import tensorflow as tf

EXPECT = {"kind": ["exploding"], "parameters": {"stiffness": "flowing"}}


def build():
    stiffness = tf.Variable([30.0, 28.0])

    def advance(count, state):
        return count + 1, state - 0.1 * stiffness * state  # culprit

    @tf.function
    def step():
        _, state = tf.while_loop(lambda count, _: count < 40, advance, (0, tf.ones(2)))
        return tf.reduce_sum(tf.abs(state))

    return step, (), {"wrt": {"stiffness": stiffness}}
