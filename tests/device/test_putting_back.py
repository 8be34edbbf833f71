"""A check leaves a device's tensors and random streams as they were, and keeps its copies on the host."""

import queue

import pytest
import torch
from device.programs import bits, network, stepper
from support.cases import alarms
from support.device import DEVICE, live_bytes, meters
from torch import nn

import gradviz


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, 3)).to(DEVICE)


@pytest.mark.parametrize("kernels", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_training_after_a_check_gives_the_same_bits(kernels):
    def train(is_checked):
        model = convolutional()
        optimizer, own = torch.optim.Adam(model.parameters(), **kernels), torch.Generator(DEVICE)
        update = stepper(model, optimizer)

        def step():
            return update(torch.randn(4, 1, 8, 8, device=DEVICE) + torch.rand((), device=DEVICE, generator=own))

        step()
        if is_checked:
            report = gradviz.check(step, verify=True)
            assert not alarms(report), str(report)
        before = bits(model, optimizer)
        step()
        return before, bits(model, optimizer)

    assert train(is_checked=True) == train(is_checked=False)


def test_the_stream_of_a_device_that_the_code_starts_is_put_back(monkeypatch):
    model, started = network(), []
    monkeypatch.setattr(torch.fake, "is_initialized", lambda: bool(started))
    torch.manual_seed(3)
    before = torch.fake.get_rng_state()

    def loss():
        started.append(True)
        return nn.functional.dropout(model(torch.randn(4, 8, device=DEVICE))).square().mean()

    gradviz.check(loss)
    assert torch.equal(torch.fake.get_rng_state(), before)


def test_the_stream_is_put_back_where_the_device_needs_no_start_as_with_mps(monkeypatch):
    monkeypatch.delattr(torch.fake, "is_initialized")
    model = network()
    before = torch.fake.get_rng_state()
    gradviz.check(lambda: model(torch.randn(4, 8, device=DEVICE)).square().mean())
    assert torch.equal(torch.fake.get_rng_state(), before)


def test_no_copy_of_weights_gradients_or_optimizer_state_is_on_the_device():
    model, x = network(256, 4), torch.randn(1, 256, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    step, in_use = stepper(model, optimizer), queue.SimpleQueue()  # a list would be put back

    def measured():
        step(x)
        in_use.put(meters.live_bytes)

    measured()
    at_rest = live_bytes()
    report = gradviz.check(measured)
    one_layer = model[0].weight.nbytes
    plain, checked = in_use.get_nowait(), in_use.get_nowait()
    assert checked < plain + one_layer
    assert live_bytes() < at_rest + one_layer
    assert report.ok, str(report)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_that_the_user_holds_is_still_the_parameters(set_to_none):
    model, x = network(), torch.randn(4, 8, device=DEVICE)
    model(x).sum().backward()
    held, before = model[0].weight.grad, bits(model)

    def step():
        model.zero_grad(set_to_none)
        model(x).square().mean().backward()

    gradviz.check(step)
    assert model[0].weight.grad is held
    assert bits(model) == before


def test_a_device_without_room_for_the_old_gradients_still_gets_its_weights_back():
    model, x = network(64), torch.randn(4, 64, device=DEVICE)
    step = stepper(model, torch.optim.SGD(model.parameters(), 0.1))
    step(x)
    before = [parameter.detach().cpu() for parameter in model.parameters()]

    def fill_the_device():
        step(x)
        model.zero_grad()
        meters.capacity = meters.live_bytes + model[0].weight.nbytes - 1

    report = gradviz.check(fill_the_device)
    assert all(torch.equal(now.cpu(), old) for now, old in zip(model.parameters(), before, strict=True))
    assert model[0].weight.grad is None
    assert any("`.grad`" in sentence for sentence in report.unchecked), report.unchecked
