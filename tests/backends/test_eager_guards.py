"""What the guards of PyTorch and Paddle read from scripts that make their own models. The oracle is a plain run."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.watched import run_plain, run_watched

from gradviz.watching.samples import Samples

WORDS = {
    "torch": SimpleNamespace(
        head="import torch as fw\nfrom torch import nn\nfw.manual_seed(0)\n",
        norm="nn.BatchNorm1d",
        adam="fw.optim.Adam({}.parameters(), 0.01)",
        clear="zero_grad()",
        grad="fw.autograd.grad",
        by_hand="weight.data -= 0.1 * weight.grad; weight.grad = None",
        source="fw.randn([8, 4]).requires_grad_()",
    ),
    "paddle": SimpleNamespace(
        head="import paddle as fw\nfrom paddle import nn\nfw.seed(0)\n",
        norm="nn.BatchNorm1D",
        adam="fw.optimizer.Adam(0.01, parameters={}.parameters())",
        clear="clear_grad()",
        grad="fw.grad",
        by_hand="weight.set_value(weight - 0.1 * weight.grad); weight.clear_gradient()",
        source="fw.to_tensor(fw.randn([8, 4]), stop_gradient=False)",
    ),
}


@pytest.fixture(params=WORDS)
def w(request):
    pytest.importorskip(request.param)
    return WORDS[request.param]


@pytest.fixture
def readings(monkeypatch):
    """Those of the sampled steps."""
    seen, add = [], Samples.add
    monkeypatch.setattr(Samples, "add", lambda self, step, reading: (seen.append(reading), add(self, step, reading)))
    return seen


def values(model):
    return {name: tensor.detach().numpy().copy() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_first_step_of_models_made_in_a_function_is_read_by_name(w, readings, by_hand):
    update = f"for weight in models.parameters(): {w.by_hand}" if by_hand else f"opt.step(); opt.{w.clear}"
    source = f"""{w.head}
def main(steps):
    body, head = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6)), nn.Linear(6, 1)
    {"" if by_hand else "opt = " + w.adam.format("nn.Sequential(body, head)")}
    for step in range(steps):
        loss = (head(body(fw.randn([8, 4]))) - 1).square().mean()
        loss.backward()
        {update.replace("models", "nn.Sequential(body, head)")}
    return head, steps and loss.item()
head, loss = main(STEPS)
"""
    before, after = (run_plain(source.replace("STEPS", steps)) for steps in "01")
    assert run_watched(source.replace("STEPS", "51")).steps == 51
    first, later = readings
    old, new = values(before["head"])["weight"], values(after["head"])["weight"]
    assert first.loss == pytest.approx(after["loss"])
    assert first.changes["head.weight"] == pytest.approx(np.linalg.norm(new - old) / np.linalg.norm(old), rel=1e-4)
    assert (first.layer_types["body.0.weight"], first.layer_types["body.1.bias"]) == ("Linear", "LayerNorm")
    assert first.norms.keys() == later.norms.keys() == later.changes.keys()


@pytest.mark.parametrize("by_hand", [False, True])
def test_only_updates_count_and_an_attack_is_no_training_loop(w, by_hand):
    update = f"for weight in model.parameters(): {w.by_hand}" if by_hand else f"opt.step(); opt.{w.clear}"
    source = f"""{w.head}
model = nn.Linear(4, 1)
{"" if by_hand else "opt = " + w.adam.format("model")}
for batch in range(20):
    x = {w.source}
    for attack in range(3):
        x = x + 0.1 * {w.grad}(model(x).sum(), x)[0]
    model(x.detach() / (batch != 13)).square().mean().backward()
    if batch % 3 == 2:
        {update}
"""
    assert run_watched(source).bad_step.step == 13 // 3


@pytest.mark.parametrize(("fold", "step"), [(0, 0), (6, 0), (6, 2)])
def test_each_of_many_models_is_found_and_left_sound(w, fold, step):
    source = f"""{w.head}
import types
hidden = types.ModuleType("hidden")
def train(fold):
    hidden.model = nn.Sequential(nn.Linear(4, 6), {w.norm}(6), nn.Linear(6, 1))
    hidden.models = [*getattr(hidden, "models", []), hidden.model]
    model, opt = hidden.model, {w.adam.format("hidden.model")}
    for step in range(3):
        x = fw.randn([8, 4]) / ((fold, step) != ({fold}, {step}))  # culprit
        model(x).square().mean().backward()
        opt.step(); opt.{w.clear}
for fold in range(8):
    train(fold)
"""
    outcome = run_watched(source)
    assert outcome.culprit.endswith("# culprit")
    assert all(np.isfinite(array).all() for array in values(outcome.names["hidden"].models[fold]).values())
