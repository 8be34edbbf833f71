"""Keras's `fit` under a watcher, on each backend."""

import pytest
from support.outside import run_python
from watching.trainers import keras_fit


def test_a_resumed_run_counts_updates_and_loses_nothing(tmp_path):
    keras_fit.a_resumed_run_counts_updates_and_loses_nothing(tmp_path)


def test_a_script_is_watched_by_itself():
    keras_fit.a_script_is_watched_by_itself()


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_another_backend(backend):
    done = run_python("-m", "watching.trainers.keras_fit", KERAS_BACKEND=backend)
    assert done.returncode == 0, done.stderr[-4000:]
