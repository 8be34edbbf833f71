"""A multi-scale loss shrinks the output with area resampling, which has no derivative."""

import tensorflow as tf

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "raises": "LookupError"}


def build():
    tf.random.set_seed(0)
    image = tf.Variable(tf.random.uniform((1, 8, 8, 1)))

    def step():
        small = tf.image.resize(tf.sigmoid(image), (4, 4), method="area")  # culprit
        return tf.reduce_mean(tf.square(small - 0.2))

    return step, (), {"wrt": {"image": image}}
