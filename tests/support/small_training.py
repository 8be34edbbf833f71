"""A small PyTorch training as source text, for the tests of how `--watch` finds and replays a loop."""

import textwrap

import torch
from support.watched import run_plain, run_watched

POISONED = 13
SET_UP = """\
import itertools, random, numpy as np, torch
torch.manual_seed(0)
model, critic = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
optimizer, critic_optimizer = (torch.optim.SGD(each.parameters(), 0.01, momentum=0.9) for each in (model, critic))
data = torch.rand(200, 3, 4) + 0.5
if poisoned is not None:
    data[poisoned, 1, 0] = 0
history = []
def loss_of(x, network=model):
    return network(torch.log(x)).square().mean()  # culprit
def update(optimizer=optimizer):
    optimizer.step()
    optimizer.zero_grad()
    history.append(model.weight.detach().clone())
def step(x):
    loss_of(x).backward()
    update()
"""


def set_up(poisoned=POISONED, more=""):
    """Give the names of an earlier cell, which has made the model, the data and `step`."""
    return run_plain(SET_UP + textwrap.dedent(more), {"__name__": "__main__", "poisoned": poisoned})


def watch(code, poisoned=POISONED, more="", **options):
    return run_watched(textwrap.dedent(code), set_up(poisoned, more), **options)


def assert_stops(code, step, updates=None, poisoned=POISONED, more=""):
    """It must name this step and the culprit, and keep the weights that a plain run has after so many updates."""
    watched = watch(code, poisoned, more)
    assert watched.bad_step is not None and watched.bad_step.step == step, watched.bad_step
    assert watched.bad_step.report.findings and watched.culprit.endswith("# culprit"), watched.bad_step
    plain = run_plain(textwrap.dedent(code), set_up(poisoned, more))
    assert torch.equal(watched.names["model"].weight, plain["history"][(updates or step) - 1])
    return watched
