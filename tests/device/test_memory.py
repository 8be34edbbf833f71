"""A check needs little more of a device than the plain run, and a report needs none of it."""

import math

import pytest
import torch
from support.cases import alarms
from support.device import DEVICE, live_bytes, metered
from support.on_torch import assert_norms, data, ids_of, plain_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradviz
from gradviz.backends.torch import summaries
from gradviz.trace.stats import Stats

SCALARS = 64  # bytes: one number stands in for each tensor that only lends its form to an op


def deep_model(width, depth):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(*blocks).to(DEVICE)


@pytest.mark.parametrize(("steps", "is_reentrant"), [(1, None), (5, None), (1, False), (1, True)])
def test_the_peak_is_near_the_plain_one_and_the_report_holds_nothing(steps, is_reentrant):
    model, x = deep_model(256, 12), data(512, 256).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())

    def run(steps=steps):
        for _ in range(steps):
            optimizer.zero_grad()
            h = model[0](x)
            for block in model[1:]:
                h = h + (block(h) if is_reentrant is None else checkpoint(block, h, use_reentrant=is_reentrant))
            h.square().mean().backward()
            optimizer.step()
        return h

    run(1)
    with metered() as plain:
        run(1)
    before = live_bytes()
    with metered() as checked:
        report = gradviz.check(run)
    assert report.ok, str(report)
    assert checked.peak_bytes <= 1.5 * plain.peak_bytes
    assert live_bytes() - before <= SCALARS
    report.rerun(stop=ids_of(report, "tanh")[-1:])
    assert live_bytes() - before <= SCALARS


@pytest.mark.parametrize("raises", [False, True])
def test_the_report_of_a_small_run_holds_nothing_either(raises):
    model, x = deep_model(32, 2), data(64, 32).to(DEVICE)

    def loss():
        h = model(x)
        return h @ h if raises else h + torch.zeros_like(h)

    before = live_bytes()
    report = gradviz.check(loss)
    assert live_bytes() - before <= SCALARS and report.ok != raises


@pytest.mark.parametrize("first", [1.0, math.nan])
def test_activations_and_gradients_are_measured_where_they_are(first):
    w, x = nn.Parameter(torch.ones(512, device=DEVICE)), data(256, 512).to(DEVICE)
    x[0, 0] = first

    def used(depth):
        def loss():
            h = x * w
            for _ in range(depth):
                h = h.sin()
            return h.square().mean()

        with metered() as meter:
            assert gradviz.check(loss).ok == (first == 1.0)
        return meter

    shallow, deep = used(4), used(44)
    assert deep.bytes_to_host - shallow.bytes_to_host < x.nbytes and deep.syncs - shallow.syncs < 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_reads_of_a_small_run_do_not_grow_with_the_ops(dtype):
    w, x = nn.Parameter(0.1 * data(32, 32).to(DEVICE, dtype)), data(20, 32).to(DEVICE, dtype)

    def syncs(depth):
        def loss():
            h = x
            for _ in range(depth):
                h = h + 0.1 * (h @ w).relu() + 0 * h
            return h.mean()

        with metered() as used:
            report = gradviz.check(loss)
        assert_norms(report, {"w": plain_gradients(loss, {"w": w})["w"].cpu()})
        return used.syncs

    assert 0 < syncs(40) == syncs(4)


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e30, 0.0])
@pytest.mark.parametrize("bad", [None, math.nan, -math.inf])
def test_a_summary_on_the_device_is_the_hosts(monkeypatch, scale, bad):
    monkeypatch.setattr(summaries, "_PIECE", 100)
    tensor = (scale * data(6, 5, 12)).transpose(0, 2)
    tensor[7, 1, 2] = 0
    if bad is not None:
        tensor[4, 3, 1] = tensor[9, 0, 0] = bad
    ours, on_device = Stats(tuple(tensor.shape), math.nan), summaries.DeviceSummaries()
    on_device.add(ours, tensor.to(DEVICE))
    on_device.flush()
    theirs = Stats.of(tensor.numpy())
    assert ours.norm == pytest.approx(tensor.double().norm().item(), rel=1e-5, abs=0, nan_ok=True)
    assert ours.details.mean == pytest.approx(theirs.details.mean, rel=1e-4, abs=0)
    for name in set(theirs.details.__slots__) - {"mean", "histogram"}:
        assert getattr(ours.details, name) == getattr(theirs.details, name), name


@pytest.mark.parametrize("size", [8, 2000])
def test_a_gradient_is_read_before_a_hook_edits_it(size):
    def hide(parameter):
        parameter.grad.nan_to_num_(0, 0, 0)

    w = nn.Parameter(torch.zeros(size, device=DEVICE))
    w.register_post_accumulate_grad_hook(hide)
    report = gradviz.check(lambda: w.sqrt().sum().backward(), wrt={"w": w})
    assert report.parameters["w"].state == "nonfinite" and "sqrt" in alarms(report)[0].source.code


@pytest.mark.parametrize("rows", [4, 20000])
def test_a_toggle_over_two_devices(rows):
    model, x, scale = deep_model(8, 2), data(rows, 8).to(DEVICE), nn.Parameter(torch.tensor(2.0))

    def loss(cut):
        return (model[1](cut(model[0](x))) * scale).cpu().square().mean()

    report = gradviz.check(loss, torch.detach)
    released = report.rerun(release=ids_of(report, "detach"))
    gradients = plain_gradients(lambda: loss(torch.clone), dict(model.named_parameters(), scale=scale))
    assert_norms(released, {name: gradient.cpu() for name, gradient in gradients.items()})
