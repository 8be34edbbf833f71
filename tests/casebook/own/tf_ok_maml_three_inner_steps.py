"""Second-order MAML with three functional inner steps and a learned step size."""

import keras
import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"start": "flowing", "rate": "flowing"}, "own_backward": True}


def build():
    keras.utils.set_random_seed(0)
    start, rate = tf.Variable([[0.3], [-0.2]]), tf.Variable(0.1)
    support, query, optimizer = tf.random.normal((5, 2)), tf.random.normal((5, 2)), keras.optimizers.Adam()

    def step():
        with tf.GradientTape() as outer:
            fast = tf.identity(start)
            for _ in range(3):
                with tf.GradientTape() as inner:
                    inner.watch(fast)
                    adapt = tf.reduce_mean(tf.square(support @ fast - 1.0))
                fast = fast - rate * inner.gradient(adapt, fast)
            loss = tf.reduce_mean(tf.square(query @ fast - 1.0))
        optimizer.apply(outer.gradient(loss, [start, rate]), [start, rate])

    return step, (), {"wrt": {"start": start, "rate": rate}}
