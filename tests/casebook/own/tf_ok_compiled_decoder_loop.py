"""A compiled decoder writes into a TensorArray and feeds back its own argmax."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"table": "flowing", "cell": "flowing", "head": "flowing"}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    table, cell, head = (tf.Variable(0.5 * tf.random.normal(shape)) for shape in [(5, 4), (4, 4), (4, 5)])
    truth, weights = tf.constant([[1, 2], [3, 0], [4, 4]]), [table, cell, head]

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            token, state, outputs = tf.zeros(2, tf.int64), tf.zeros((2, 4)), tf.TensorArray(tf.float32, size=3)
            for t in tf.range(3):
                state = tf.tanh(state @ cell + tf.gather(table, token))
                logits = state @ head
                token, outputs = tf.argmax(logits, axis=1), outputs.write(t, logits)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(truth, outputs.stack()))
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))

    return step, (), {"wrt": {"table": table, "cell": cell, "head": head}}
