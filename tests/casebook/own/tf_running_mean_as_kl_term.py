"""A VAE adds its KL tracker's result to the loss, and the KL term regularises nothing."""

import keras
import tensorflow as tf
from keras import layers

EXPECT = {"kind": ["left_graph"], "parameters": {"mean": "flowing", "spread": "flowing", "decoder": "flowing"}}


def build():
    keras.utils.set_random_seed(0)
    mean, spread, decoder = layers.Dense(2), layers.Dense(2), layers.Dense(4)
    tracker, x = keras.metrics.Mean(), tf.random.normal((6, 4))

    def step():
        mu, log_var = mean(x), spread(x)
        z = mu + tf.exp(0.5 * log_var) * tf.random.normal(mu.shape)
        kl = 0.5 * tf.reduce_mean(tf.exp(log_var) + mu**2 - 1.0 - log_var)
        tracker.update_state(kl)  # culprit
        return tf.reduce_mean(tf.square(decoder(z) - x)) + tracker.result()  # culprit

    step()
    return step, (), {"wrt": {"mean": mean.kernel, "spread": spread.kernel, "decoder": decoder.kernel}}
