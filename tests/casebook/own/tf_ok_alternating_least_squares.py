"""Two factors are updated in turn, each while the other is held."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"users": "flowing", "items": "flowing"}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    users, items, ratings = (
        tf.Variable(tf.random.normal((4, 2))),
        tf.Variable(tf.random.normal((2, 5))),
        tf.random.normal((4, 5)),
    )

    def train():
        for _ in range(30):
            for factor in (users, items):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(users @ items - ratings))
                factor.assign_sub(0.1 * tape.gradient(loss, factor))

    return train, (), {"wrt": {"users": users, "items": items}}
