"""Accelerators, as far as a CPU can stand in for one."""

import subprocess
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import rnn
from support.on_tensorflow import assert_norms, plain_gradients

import gradviz
from gradviz.backends.tensorflow.vocabulary import kind_of
from gradviz.trace.roles import Role


def test_on_a_second_device():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("second_device.py"),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_fused_recurrent_ops_and_control_flow_are_not_taken_for_draws():
    fused = [name for name in dir(tf.raw_ops) if name.startswith(("CudnnRNN", "BlockLSTM", "GRUBlock", "LSTMBlock"))]
    assert "CudnnRNNV3" in fused
    for op in (*fused, "StatefulPartitionedCall", "StatelessIf", "StatelessWhile", "StatelessCase"):
        assert kind_of(op).role is not Role.RANDOM, op
    for op in ("RandomUniform", "Multinomial", "StatelessRandomNormalV2", "StatefulUniform", "StatelessShuffle"):
        assert kind_of(op).role is Role.RANDOM, op


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("layer", [keras.layers.LSTM, keras.layers.GRU])
@pytest.mark.parametrize("first_row", [[0, 1, 2], [1, 2, 0]], ids=["padded left", "padded right"])
def test_an_error_of_cudnn_that_keras_catches_is_no_finding(layer, first_row, monkeypatch):
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Embedding(9, 4, mask_zero=True), layer(4), keras.layers.Dense(1)])

    def loss():
        return tf.reduce_mean(model(tf.constant([first_row, [1, 2, 3]])) ** 2)

    loss()
    report = gradviz.check(loss)
    assert report.ok, str(report)
    assert_norms(report.parameters, plain_gradients(loss, {each.path: each for each in model.trainable_variables}))
