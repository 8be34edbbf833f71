"""A rendered image is blurred with SciPy, so only the exposure is fitted."""

import tensorflow as tf
from scipy import ndimage

EXPECT = {"kind": ["left_graph"], "parameters": {"texture": "none", "exposure": "flowing"}}


def build():
    tf.random.set_seed(0)
    texture, exposure = tf.Variable(tf.random.normal((6, 6))), tf.Variable(0.8)
    photo = tf.random.uniform((6, 6))

    def render():
        sharp = tf.sigmoid(texture)
        soft = ndimage.gaussian_filter(sharp, sigma=1.0)  # culprit
        return exposure * soft

    return lambda: tf.reduce_mean(tf.abs(render() - photo)), (), {"wrt": {"texture": texture, "exposure": exposure}}
