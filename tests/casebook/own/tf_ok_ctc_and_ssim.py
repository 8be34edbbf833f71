"""Library losses with infinities, masks and custom rules inside them."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"logits": "flowing", "image": "flowing"}}


def build():
    tf.random.set_seed(0)
    logits, image = tf.Variable(tf.random.normal((2, 5, 4))), tf.Variable(tf.random.uniform((1, 6, 6, 1)))
    photo = tf.random.uniform((1, 6, 6, 1))

    def step():
        spelling = tf.nn.ctc_loss(tf.constant([[1, 2], [3, 0]]), logits, [2, 1], [5, 4], logits_time_major=False)
        return tf.reduce_mean(spelling) - tf.reduce_mean(tf.image.ssim(image, photo, 1.0, filter_size=3))

    return step, (), {"wrt": {"logits": logits, "image": image}}
