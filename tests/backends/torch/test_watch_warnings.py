"""The warnings before a NaN, on real training runs: each fault gets its own, once, and no healthy run gets any."""

import re
import warnings
from textwrap import dedent, indent

import pytest
from support.watched import run_watched

SET_UP = """
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))
optimizer = Adam(model.parameters(), 0.01)
size, count = 32, len(images)

def set_rate(rate, group=0):
    optimizer.param_groups[group]["lr"] = rate
"""


def loop(set_up="", before="", loss="F.cross_entropy(model(x), y)", after="", steps=600, update=None):
    body = [
        "rows = torch.randint(count, (size,))",
        "x, y = images[rows], labels[rows]",
        before,
        f"loss = {loss}",
        update or "optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
        after,
    ]
    return f"{dedent(set_up)}\nfor step in range({steps}):\n" + indent("\n".join(map(dedent, body)), "    ") + "\n"


def scheduled(schedule, **more):
    return loop(f"schedule = lr_scheduler.{schedule}", after="schedule.step()", **more)


HEALTHY = {
    "a single spike": loop(before="if step == 300: x, y = 20 * x, y.roll(1)"),
    "batches of two": loop("size = 2"),
    "a negative loss": loop(
        loss="F.gaussian_nll_loss(model(x)[:, 0], x.mean(1), model(x)[:, 1].exp()) + 1", set_up="set_rate(0.003)"
    ),
    "a long warm-up from zero": scheduled("LambdaLR(optimizer, lambda step: max(step - 200, 0) / 400)"),
    "a rate that ends at zero": scheduled("LambdaLR(optimizer, lambda step: max(1 - step / 400, 0))"),
    "warm restarts": scheduled("CosineAnnealingWarmRestarts(optimizer, 200)"),
    "converged on a hinge": loop("count = 20", loss="F.multi_margin_loss(model(x), y)"),
    "converged to a floor": loop(
        "model = nn.Linear(2, 1)\noptimizer = SGD(model.parameters(), 0.2)\ninputs = torch.randn(50, 2)",
        loss="F.mse_loss(model(inputs), images[:50, 20:21])",
    ),
    "frozen layers": loop(
        "model[0].requires_grad_(False)\noptimizer = Adam(model[4].parameters(), 0.01)",
        update="model.zero_grad()\nloss.backward()\noptimizer.step()",
    ),
    "frozen half-way": loop(before="if step == 200: model[0].requires_grad_(False)"),
    "accumulation": loop(
        update="loss.backward()\nif step % 3 == 2:\n    optimizer.step()\n    optimizer.zero_grad()", steps=900
    ),
    "a loss scaler that skips": loop(
        "scaler = torch.amp.GradScaler('cpu', 2.0**126, growth_interval=10)",
        update="optimizer.zero_grad()\nscaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()",
    ),
    "another loss in the same loop": loop(
        loss="F.mse_loss(model(x), x[:, 20:30]) if step < 250 else F.cross_entropy(model(x), y)"
    ),
    "another loop with another loss and fewer layers": loop(steps=250)
    + loop("optimizer = Adam(model[4].parameters(), 0.001)", loss="50 + F.cross_entropy(model(x), y)", steps=350),
    "another loop that leaves a layer out": loop(steps=100)
    + loop(loss="F.mse_loss(model[:3](x), x[:, :32])", steps=400),
    "a sweep that makes a new model": "for rate in (0.05, 1e-5):\n"
    + indent(loop("model = nn.Linear(64, 10)\noptimizer = Adam(model.parameters(), rate)", steps=210), "    "),
    "a GAN": loop(
        """
        maker = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 64), nn.Sigmoid())
        of_maker = Adam(maker.parameters(), 0.002)
        set_rate(0.002)
        """,
        before="fake = maker(torch.randn(size, 8))",
        loss="F.softplus(-model(x)[:, 0]).mean() + F.softplus(model(fake.detach())[:, 0]).mean()",
        after="of_maker.zero_grad()\nF.softplus(-model(fake)[:, 0]).mean().backward()\nof_maker.step()",
    ),
    "a critic, whose last bias cancels": loop(
        "model[4] = nn.Linear(32, 1)\noptimizer = Adam(model.parameters(), 0.001)",
        loss="model(torch.rand(size, 64)).mean() - model(x).mean()",
        steps=260,
    ),
    "a policy gradient": loop(
        before="policy = torch.distributions.Categorical(logits=model(x))\naction = policy.sample()",
        loss="-(policy.log_prob(action) * ((action == y).float() - 0.5)).mean()",
        set_up="set_rate(0.003)",
    ),
}

LEAP = r"At step 3[01]\d, the loss leapt from about 0\.\d+, .* still about 2\.\d+\. .* most in `\d` \(Linear\)"
FAULTY = {
    "the rate leaps": (loop(before="if step == 310: set_rate(0.5)", steps=480), LEAP),
    "the labels are shuffled": (loop(before="if step >= 310: y = labels[torch.randint(count, (size,))]"), LEAP),
    "the rate is set to zero": (
        loop(before="if step == 310: set_rate(0.0)"),
        r"By step 350, the weights of `0` \(Linear\), `2` \(Linear\) and `4` \(Linear\) had stopped moving",
    ),
    "one group's rate is set to zero": (
        loop(
            "optimizer = Adam([{'params': layer.parameters()} for layer in model[::2]], 0.01)",
            before="if step == 310: set_rate(0.0, group=1)",
        ),
        r"By step 350, the weights of `2` \(Linear\) had stopped moving",
    ),
    "an epoch's schedule is stepped at each batch": (scheduled("StepLR(optimizer, 20)"), "had stopped moving"),
    "a layer is pushed below its ReLU": (
        loop(before="if step == 60: model[2].bias.data -= 100", steps=400),
        r"By step 100, `0` \(Linear\) and `2` \(Linear\) had died",
    ),
    "a layer dies before the second sample": (
        loop(before="if step == 3: model[2].bias.data -= 100", steps=260),
        r"By step 50, `0` \(Linear\) and `2` \(Linear\) had died",
    ),
    "the rate is set to zero early": (
        loop(before="if step == 100: set_rate(0.0)", steps=260),
        "By step 100, .* had stopped moving",
    ),
    "a branch is multiplied by zero": (
        loop("extra = nn.Linear(64, 10)", loss="F.cross_entropy(model(x) + 0 * extra(x), y)", steps=260),
        r"`extra.weight` and `extra.bias` had only zero gradients",
    ),
    "a sigmoid saturates": (
        loop("model[1] = nn.Sigmoid()", before="if step == 10: model[0].bias.data -= 60", steps=400),
        r"By step 50, `0` \(Linear\) had died",
    ),
}
FOR_EVERY_COMMIT = {
    "a single spike",
    "a rate that ends at zero",
    "warm restarts",
    "converged on a hinge",
    "another loss in the same loop",
    "another loop that leaves a layer out",
    "a GAN",
    "a sweep that makes a new model",
    "a critic, whose last bias cancels",
    "the labels are shuffled",
    "a layer dies before the second sample",
    "one group's rate is set to zero",
    "a layer is pushed below its ReLU",
}


def cases(runs):
    return [pytest.param(name, marks=() if name in FOR_EVERY_COMMIT else pytest.mark.slow) for name in runs]


def warnings_of(source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome = run_watched(SET_UP + source)
    assert outcome.steps
    return [str(warning.message) for warning in caught if warning.category is RuntimeWarning]


@pytest.mark.parametrize("name", cases(HEALTHY))
def test_a_healthy_run_gets_no_warning(name):
    assert warnings_of(HEALTHY[name]) == []


@pytest.mark.parametrize("name", cases(FAULTY))
def test_a_fault_gets_one_warning_with_its_step_and_layer(name):
    source, expected = FAULTY[name]
    (warning,) = warnings_of(source)
    assert re.search(expected, warning)
