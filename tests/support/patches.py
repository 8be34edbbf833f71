"""Applying a finding's patch as a user would, and letting the plain framework judge the result."""

import math
import subprocess

import numpy as np
from support.cases import Case, alarms
from support.plain import observe

# Faults that leave the forward pass right, so that a patch must keep the loss.
BACKWARD_ONLY = {"stop_gradient", "non_differentiable", "left_graph", "not_recorded", "nonfinite_backward"}
# Faults that leave the plain framework with no complaint, so that a patch must only bring none and change the training.
GRADIENTS_FLOW = {"stale_gradient", "step_size", "leak", "batch_mixing", "future_leak", "loss_input", "broadcast"}


def apply(diff, path, tool="patch"):
    """Change a file with `patch` or `git apply`, from its folder."""
    command = ["patch", "-s", "-p1", "--binary", "--fuzz=0"] if tool == "patch" else ["git", "apply"]
    data = diff if isinstance(diff, bytes) else diff.encode()
    done = subprocess.run(command, input=data, cwd=path.parent, capture_output=True, check=False)
    assert done.returncode == 0, f"{done.stdout.decode()}{done.stderr.decode()}\n{diff}"


def confirm_patches(path, folder):
    """Apply each patch that a casebook program gets, by itself, and say how many there were."""
    case, framework = Case(path, folder), path.name.partition("_")[0]
    found = alarms(case.check())
    patched = [finding for finding in found if finding.patch]
    text = case.copy.read_text()
    for number, finding in enumerate(patched):
        mended = folder / str(number) / case.copy.name
        mended.parent.mkdir()
        mended.write_text(text)
        apply(finding.patch, mended)
        before, after = observe(case.copy, framework), observe(mended, framework)
        if finding.kind in GRADIENTS_FLOW:
            new = set(after.complaints) - set(before.complaints)
            # The patch of a leak is there to take the gradient from the parameters that it names.
            held = {each for each in new if finding.kind == "leak" and each.endswith("gets no gradient")}
            assert new == held and len(held) <= len(finding.parameters), f"{new}\n{finding.patch}"
        elif len(found) == 1:
            assert not after.complaints, f"{after.complaints}\n{finding.patch}"
        else:
            assert set(after.complaints) < set(before.complaints), f"{after.complaints}\n{finding.patch}"
        # The oracle runs op by op, where a fault of compiled code alone does not show.
        assert before.complaints or _differ(before, after) or finding.kind == "mode_mismatch", (
            f"the gradients are as they were\n{finding.patch}"
        )
        if finding.kind in BACKWARD_ONLY and before.losses and after.losses and math.isfinite(before.losses[0]):
            assert math.isclose(before.losses[0], after.losses[0], rel_tol=0.01, abs_tol=1e-3), finding.patch
    return len(patched)


def _differ(one, other):
    """Whether any pass gave any parameter another gradient."""
    first, second = ([each for passes in seen.gradients.values() for each in passes] for seen in (one, other))
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any(a.shape != b.shape or not np.allclose(a, b) for a, b in pairs)
