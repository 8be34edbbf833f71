"""DistributedDataParallel, with two real processes on loopback."""

from pathlib import Path

from support.workers import run_workers

WRAPPINGS = ["plain", "small buckets", "unused", "static"]


def test_two_workers(tmp_path):
    """One test, so that the workers start once however the tests are spread over processes."""
    seen = run_workers(Path(__file__).with_name("ddp_worker.py"), tmp_path, 2)
    for worker in seen:
        assert_stopped(worker["forward"], "nonfinite_forward", "hidden = self.norm(")
        assert_stopped(worker["backward"], "nonfinite_backward", "hidden = hidden + (hidden * 0).sqrt()")
        assert_stopped(worker["first worker"], "nonfinite_backward", "hidden = hidden + (hidden", culprit=0)
        assert_stopped(worker["loss"], "nonfinite_forward", "loss = loss + (math.inf")
        assert_stopped(worker["raise without sync"], "backward_error", "hidden += 1")
        for wrapping in WRAPPINGS:
            assert_stopped(worker[f"raise, {wrapping}"], "backward_error", "hidden += 1")
            assert_stopped(worker[f"raise at once, {wrapping}"], "backward_error", "hidden += 1", step=0)
        assert_names_the_unused(worker["unused"])
        assert worker["going back"]["text"].startswith("At step 12 on worker 1, the update made a weight NaN")
        assert "from before step 9." in worker["going back"]["text"]
        assert worker["going back"]["is at"] == 9
        assert worker["uneven"][0] == worker["uneven"][1]
    for scenario in (*WRAPPINGS, "armed"):
        assert seen[0][f"check, {scenario}"] == {"states": [], "goes on": True}
        assert seen[1][f"check, {scenario}"] == {"states": [[None, "flowing"]], "goes on": True}
    assert abs(seen[1]["gathering"]["error"]) < 1e-3
    assert "all-gathers were not run" in seen[1]["gathering"]["unchecked"]
    assert "op by op only" in seen[1]["gathering"]["unchecked"]


def assert_stopped(seen, kind, code, step=3, culprit=1):
    assert seen["text"].startswith(f"At step {step} on worker {culprit}, ")
    assert "The step was undone." in seen["text"]
    assert "also born" not in seen["text"]
    assert (seen["kind"], seen["code"][: len(code)], seen["goes on"]) == (kind, code, True)


def assert_names_the_unused(seen):
    error = "Expected to have finished reduction"
    assert error in seen["plain"]
    assert seen["finding"][:3] == ["unused", "error", ["module.spare.bias", "module.spare.weight"]]
    assert error in seen["finding"][3]
    assert error in seen["watched"][0]
    assert seen["watched"][1].startswith("`module.spare.weight` and `module.spare.bias` got no gradient")
