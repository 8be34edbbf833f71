"""The whole of a check, and of a toggle, against a plain eager step and against `enable_check_numerics`."""

import os
import statistics
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import tensorflow as tf
from keras import layers

import gradviz

ROUNDS = 7


def resnet():
    model = keras.applications.ResNet50(weights=None, input_shape=(128, 128, 3), classes=10)
    return classifier_loss(model, tf.random.uniform((4, 128, 128, 3)), tf.range(4))


def transformer():
    tokens = keras.Input((64,), dtype="int32")
    x = layers.Embedding(1000, 128)(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32, dropout=0.1)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    batch = tf.random.uniform((8, 64), 0, 1000, tf.int32)
    return classifier_loss(keras.Model(tokens, layers.Dense(1000, "softmax")(x)), batch, batch)


def classifier_loss(model, x, y):
    objective = keras.losses.SparseCategoricalCrossentropy()
    return lambda: objective(y, model(x, training=True)), model.trainable_weights


def unrolled_rnn():
    weights = [tf.Variable(tf.random.normal((32, 32), stddev=0.15)) for _ in range(2)]
    sequence = tf.unstack(tf.random.normal((200, 8, 32)))

    def loss():
        state = tf.zeros((8, 32))
        for x in sequence:
            state = tf.tanh(x @ weights[0] + state @ weights[1])
        return tf.reduce_mean(state * state)

    return loss, weights


def ratios(loss, weights):
    """Medians of CPU time, each round's against its own plain step."""

    def plain():
        with tf.GradientTape() as tape:
            value = loss()
        tape.gradient(value, weights)

    def peer():
        tf.debugging.enable_check_numerics()
        plain()
        tf.debugging.disable_check_numerics()

    def seconds(action):
        start = time.process_time()
        result = action()
        return time.process_time() - start, result

    rounds = []
    for _ in range(ROUNDS + 1):
        base, _ = seconds(plain)
        check, report = seconds(lambda: gradviz.check(loss))
        toggle, _ = seconds(report.rerun)
        report.close()
        rounds.append((base, check / base, toggle / base, seconds(peer)[0] / base))
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def main():
    keras.utils.set_random_seed(0)
    print(f"{'':14}{'plain step':>12}{'check':>8}{'toggle':>8}{'check_numerics':>16}")
    for build in (resnet, transformer, unrolled_rnn):
        base, check, toggle, peer = ratios(*build())
        print(f"{build.__name__:14}{base * 1e3:9.0f} ms{check:7.2f}×{toggle:7.2f}×{peer:15.1f}×", flush=True)


if __name__ == "__main__":
    main()
