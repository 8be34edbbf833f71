"""`check` and `watch` under `tf.distribute`: two logical devices, and two real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("distributed_training.py")
LINE = "return tf.square(prediction - tf.sqrt(y))"


def results_of(mode, environments, folder):
    with ExitStack() as stack:
        processes = []
        for number, extra in enumerate(environments):
            log = stack.enter_context((folder / f"{number}.log").open("w"))
            command = [sys.executable, SCRIPT, mode]
            processes.append(subprocess.Popen(command, env=os.environ | extra, stdout=log, stderr=subprocess.STDOUT))
            stack.callback(processes[-1].kill)
        codes = [process.wait(400) for process in processes]
    logs = [(folder / f"{number}.log").read_text() for number in range(len(codes))]
    assert not any(codes), "\n".join(logs)
    return [json.loads(next(line for line in log.splitlines() if line.startswith('{"'))) for log in logs]


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    return results_of("mirrored", [{}], tmp_path_factory.mktemp("mirrored"))


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (first, second)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)]
    direct = {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    return results_of("workers", [{"TF_CONFIG": c, **direct} for c in configs], tmp_path_factory.mktemp("workers"))


@pytest.mark.parametrize(("setting", "origin"), [("mirrored", "replica 1"), ("workers", "worker 1")])
def test_all_stop_together_and_name_the_origin(setting, origin, request):
    for results in request.getfixturevalue(setting):
        seen = results["watched_steps"]
        assert seen["step"] == 7 and seen["text"].startswith(f"✗ Step 7, {origin}: "), seen["text"]
        assert seen["alarm"][:3] == ["nonfinite_forward", "Sqrt", LINE]
        assert seen["nothing lost"] and seen["goes on"]
        assert seen["layers"] == ["net/first", "net/norm", "net/last"]


@pytest.mark.parametrize(("setting", "passes"), [("mirrored", 4), ("workers", 2)])
def test_a_distributed_step_is_checked(setting, passes, request):
    for results in request.getfixturevalue(setting):
        seen = results["checked_steps"]
        assert seen["ok"] and seen["untouched"] and seen["passes"] == passes, seen["text"]
        assert len(seen["names"]) == 6
        assert seen["alarm"][:2] == ["stop_gradient", "StopGradient"]
        assert seen["alarm"][3:] == ["net/first/kernel", "net/first/bias"]
        assert seen["released"] == "flowing"


def test_a_model_built_under_a_strategy_is_checked_on_one_batch(mirrored):
    seen = mirrored[0]["checked_model"]
    assert seen["ok"] and seen["norms"][0] == pytest.approx(seen["norms"][1], rel=1e-4)


def test_fit_under_a_strategy(mirrored):
    seen = mirrored[0]["watched_fit"]
    assert seen["ok"] and seen["finite"] and seen["step"] == 4
    assert "Step 4, replica 1" in seen["text"] and LINE in seen["text"]


def test_fit_of_tf_keras_under_a_strategy_ends_as_an_unwatched_one(mirrored):
    watched, plain = mirrored[0]["watched_legacy_fit"]
    assert watched == plain


def test_a_watcher_inside_a_replica_is_refused(mirrored):
    assert "watch the function that calls strategy.run" in mirrored[0]["watched_replica"]


@pytest.mark.parametrize("setting", ["mirrored", "workers"])
def test_a_step_that_has_run_before_is_watched(setting, request):
    for results in request.getfixturevalue(setting):
        seen = results["watched_after_plain_steps"]
        assert seen["step"] == 2 and seen["nothing lost"] and seen["alarm"][:3] == ["nonfinite_forward", "Sqrt", LINE]


def test_the_replay_has_the_batch_of_a_distributed_iterator(mirrored):
    seen = mirrored[0]["watched_iterator"]
    assert seen["step"] == 3 and seen["alarm"][:3] == ["nonfinite_forward", "Sqrt", LINE]
