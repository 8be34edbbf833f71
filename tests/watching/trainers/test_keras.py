"""Keras's `fit` under a watcher, on each backend."""

from contextlib import nullcontext

import numpy as np
import pytest
import tf_keras
from support.outside import run_python
from watching.trainers import keras_fit

import gradviz


def test_a_resumed_run_counts_updates_and_loses_nothing(tmp_path):
    keras_fit.a_resumed_run_counts_updates_and_loses_nothing(tmp_path)


def test_tf_keras_draws_the_same_noise_in_each_of_several_fits():
    def trained(watched):
        tf_keras.utils.set_random_seed(0)
        model = tf_keras.Sequential([tf_keras.layers.GaussianNoise(1.0, seed=1), tf_keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        for _ in range(2):
            with watched(model):
                model.fit(np.ones((8, 2)), np.ones(8), 4, shuffle=False, verbose=0)
        return model.get_weights()

    np.testing.assert_equal(trained(gradviz.watch), trained(nullcontext))


def test_a_script_is_watched_by_itself():
    keras_fit.a_script_is_watched_by_itself()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_another_backend(backend):
    done = run_python("-m", "watching.trainers.keras_fit", KERAS_BACKEND=backend)
    assert done.returncode == 0, done.stderr[-4000:]
