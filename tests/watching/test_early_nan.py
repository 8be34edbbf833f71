"""A NaN that ends a step before its pass. The oracle is the same code without a watcher, up to that step."""

import textwrap

import pytest
import torch
from support.watched import run_plain, run_watched

import gradviz

POISONED = 13
SET_UP = f"""\
import math, sys, torch
import torch.nn.functional as F
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
data, y = torch.rand(20, 5, 4) + 0.5, torch.ones(5, 1)
data[{POISONED}, 3, 1] = -1
"""
BODY = """\
out = model(torch.sqrt(x))  # culprit
{0}
optimizer.zero_grad(); {1}.backward(); optimizer.step()
"""
SQUARES = "loss = F.mse_loss(out, y)\n"
ENDINGS = {
    "break": SQUARES + "if torch.isnan(loss): break",
    "continue": SQUARES + "if not math.isfinite(loss.item()): continue",
    "exit": SQUARES + "if not math.isfinite(loss.item()): sys.exit(1)",
    "raise": SQUARES + "if not loss < 100: raise RuntimeError('diverged')",
    "item": "results = {'loss': F.mse_loss(out, y)}\nif results['loss'].isnan(): continue",
    "cross entropy": "loss = F.binary_cross_entropy(out.sigmoid(), y)",
    "distribution": "loss = -torch.distributions.Normal(out, 1.0).log_prob(y).mean()",
}


def body_with(ending):
    return BODY.format(ending, "loss" if ending.startswith("loss") else "results['loss']")


def loop(body, stop=20, is_in_function=False):
    code = f"for x in data[:{stop}]:\n{textwrap.indent(body, '    ')}"
    return f"def train():\n{textwrap.indent(code, '    ')}train()\n" if is_in_function else code


def assert_is_as_before_the_bad_step(names):
    plain = run_plain(SET_UP + loop(body_with(names["ending"]), stop=POISONED))
    torch.testing.assert_close(names["model"].state_dict(), plain["model"].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("is_in_function", [False, True])
@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_the_step_is_named_and_undone(ending, is_in_function):
    names = run_plain(SET_UP) | {"ending": ending}
    watched = run_watched(loop(body_with(ending), is_in_function=is_in_function), names)
    assert (watched.bad_step.step, watched.culprit.endswith("# culprit")) == (POISONED, True)
    assert "row 3 is bad" in watched.bad_step.report.findings[0].message
    assert_is_as_before_the_bad_step(names)


@pytest.mark.parametrize("ending", [SQUARES + "if loss.isnan(): return loss", ENDINGS["cross entropy"]])
def test_a_step_function_that_returns_or_raises_at_the_nan(ending):
    names = run_plain(SET_UP + "def step(x):\n" + textwrap.indent(body_with(ending), "    "))
    watcher = gradviz.watch(names["step"])
    with pytest.raises(gradviz.BadStep) as caught:
        for x in names["data"]:
            watcher(x)
    assert (caught.value.step, caught.value.report.findings[0].source.line) == (POISONED, SET_UP.count("\n") + 2)
    assert isinstance(caught.value.__cause__, RuntimeError) == ("return" not in ending)
    assert_is_as_before_the_bad_step(names | {"ending": ending.replace("return loss", "pass")})


def test_a_compiled_step_that_checks_its_numerics():
    source = f"""\
import numpy as np, tensorflow as tf
w, data = tf.Variable([1.0, 2.0]), np.ones((20, 2), "float32")
data[{POISONED}, 1] = -1
@tf.function
def step(x):
    with tf.GradientTape() as tape:
        roots = tf.sqrt(x)  # culprit
        loss = tf.debugging.check_numerics(tf.reduce_sum(w * roots), "loss")
    w.assign_sub(0.5 * tape.gradient(loss, w))
for x in data:
    step(tf.constant(x))
"""
    watched = run_watched(source)
    assert (watched.bad_step.step, watched.culprit.endswith("# culprit")) == (POISONED, True)
    assert watched.names["w"].numpy().tolist() == [1 - POISONED / 2, 2 - POISONED / 2]


def test_skipped_iterations_and_other_exceptions_are_no_bad_steps():
    body = "score = torch.tensor(math.nan)\nif next(turns) % 2: continue\n" + body_with(SQUARES)
    names = run_plain(SET_UP + "turns = iter(range(10))")
    with pytest.raises(StopIteration):
        run_watched(loop(body), names)
    assert names["model"][1].num_batches_tracked == 5


def test_a_line_that_the_stopped_step_never_reached_is_not_blamed():
    body = body_with(SQUARES) + "assert model[0].weight.sum() < 100\n"
    watched = run_watched(loop(body), run_plain(SET_UP))
    assert [finding.kind for finding in watched.bad_step.report.findings] == ["nonfinite_forward"]


def test_a_bad_first_step_says_that_the_code_before_its_loop_was_undone():
    names = run_plain(SET_UP + "data[0] = -1\nfirst = model[0].bias.clone()")
    watched = run_watched("torch.nn.init.zeros_(model[0].bias)\n" + loop(body_with(SQUARES)), names)
    assert "before its loop" in watched.bad_step.__notes__[0]
    assert torch.equal(names["model"][0].bias, names["first"])


def test_an_op_that_refuses_a_nan_in_the_first_step():
    names = run_plain(SET_UP + "data[0] = -1")
    watched = run_watched(loop(body_with(ENDINGS["cross entropy"])), names)
    assert (watched.bad_step.step, watched.culprit.endswith("# culprit")) == (0, True)
    assert names["model"][1].running_mean.tolist() == [0] * 4
    assert not any("--watch" in sentence for sentence in watched.bad_step.report.unchecked)


def test_an_exception_of_the_set_up_passes_through_whatever_it_says():
    with pytest.raises(ValueError, match="Input contains NaN"):
        run_watched("raise ValueError('Input contains NaN')", run_plain(SET_UP))


def test_a_pass_that_is_skipped_out_of_sight_is_mentioned():
    step = "def step(x):\n" + textwrap.indent(body_with(SQUARES + "if loss.isnan(): return"), "    ")
    summary = run_watched(loop("step(x)\n"), run_plain(SET_UP + step)).summary
    assert summary == "None of 19 steps went bad. Not counted: 1 iteration that took no gradient."


def test_looking_for_a_skipped_loss_runs_no_code_and_passes_over_a_bound():
    source = (
        SET_UP
        + """\
class Data:
    taken = 0
    @property
    def batch(self):
        self.taken += 1
        return data[self.taken]
source, bound = Data(), torch.tensor(math.inf)
for turn in range(10):
    if turn % 2: continue
    model(source.batch).sum().minimum(bound).backward()
    optimizer.step()
"""
    )
    watched = run_watched(source)
    assert (watched.bad_step, watched.names["source"].taken) == (None, 5)


def test_the_replay_has_the_ops_of_the_step_and_no_others():
    report = run_watched(loop(body_with(ENDINGS["break"])), run_plain(SET_UP)).bad_step.report
    ops = [node.op for node in report.nodes.values() if node.inputs]
    assert ops[ops.index("mse_loss") + 1] == "isnan" and len(ops) - ops.index("isnan") <= 2  # and its truth value


def test_an_exception_after_another_watchers_training_passes_through():
    source = """\
import gradviz
gradviz.watch(lambda: model(data[0]).sum().backward())()
F.binary_cross_entropy(y * math.nan, y)
"""
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        run_watched(source, run_plain(SET_UP))
