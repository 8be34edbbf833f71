"""A hand-written RMS update divides zero by zero for an unused row, and the next loss is NaN."""

import tensorflow as tf

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"table": "nonfinite"}, "own_backward": True}


def build():
    table = tf.Variable([[0.5], [0.2], [-0.3]])

    def train():
        for rows in ([0, 1], [1, 2], [0, 2]):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(tf.gather(table, rows) - 1.0))
            gradient = tf.convert_to_tensor(tape.gradient(loss, table))
            table.assign_sub(0.01 * gradient / tf.sqrt(gradient**2))  # culprit

    return train, (), {"wrt": {"table": table}}
