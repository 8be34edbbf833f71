"""A generator's output is converted to bytes and back before the critic sees it."""

import tensorflow as tf

EXPECT = {"kind": ["non_differentiable"], "parameters": {"image": "none", "critic": "flowing"}}


def build():
    tf.random.set_seed(0)
    image, critic = tf.Variable(tf.random.normal((1, 2, 2, 3))), tf.Variable(tf.random.normal((3,)))

    def step():
        stored = tf.image.convert_image_dtype(tf.sigmoid(image), tf.uint8)  # culprit
        return tf.reduce_mean(tf.square(tf.image.convert_image_dtype(stored, tf.float32) * critic - 1.0))

    return step, (), {"wrt": {"image": image, "critic": critic}}
