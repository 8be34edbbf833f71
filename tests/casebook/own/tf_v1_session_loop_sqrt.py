"""A TF1 training loop runs its own session, and a distance of zero makes the update NaN."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {}, "own_backward": True}


def build():
    v1 = tf.compat.v1

    def script():
        with tf.Graph().as_default(), v1.Session() as session:
            x, centre = v1.placeholder(tf.float32, (None, 2)), tf.Variable([1.0, 2.0])
            distance = tf.sqrt(tf.reduce_sum(tf.square(x - centre), axis=1))  # culprit
            train = v1.train.AdamOptimizer().minimize(tf.reduce_mean(distance))
            session.run(v1.global_variables_initializer())
            for _ in range(5):
                session.run(train, {x: [[1.0, 2.0], [0.0, 1.0]]})

    return script, (), {"wrt": None}
