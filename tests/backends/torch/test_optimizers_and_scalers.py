"""Optimizers, schedulers and scalers that do their work in their own way."""

import copy
import ctypes

import numpy as np
import pytest
import torch
from support.cases import alarms
from support.on_torch import data
from torch import distributed, nn

import gradviz

X = data(4, 128)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1))


def stepper(model, optimizer, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def assert_same(now, before):
    torch.testing.assert_close(now, before, rtol=0, atol=0)


class KernelSGD(torch.optim.Optimizer):
    """Writes through pointers, as a Triton or C++ kernel does."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        def elements(tensor):
            return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))

        for weight in self.param_groups[0]["params"]:
            momentum = elements(self.state[weight].setdefault("momentum", torch.zeros_like(weight)))
            momentum += elements(weight.grad)
            elements(weight)[:] -= 0.01 * momentum


OPTIMIZERS = {"through pointers": KernelSGD} | {
    f"{how} {kind.__name__}": lambda parameters, kind=kind, how=how: kind(parameters, lr=1e-3, **{how: True})
    for kind in (torch.optim.SGD, torch.optim.Adagrad)
    for how in ("fused", "foreach")
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_what_a_kernel_writes_is_measured_and_put_back(name):
    model = network()
    optimizer = OPTIMIZERS[name](model.parameters())
    step = stepper(model, optimizer)
    step(X)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    report = gradviz.check(step, X)
    assert_same([model.state_dict(), optimizer.state_dict()["state"]], before)
    step(X)
    old = before[0]["0.weight"]
    assert report.parameters["0.weight"].change == pytest.approx(((model[0].weight - old).norm() / old.norm()).item())


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    def step(self, epoch=None):
        self.last_epoch += 1
        self.optimizer.param_groups[0]["lr"] = 0.01 * (self.last_epoch + 1)


def test_a_scheduler_with_its_own_step_is_put_back_by_a_check_and_by_a_bad_step():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule, update = WarmUp(optimizer), stepper(model, optimizer)

    def step(x):
        schedule.step()
        optimizer.param_groups[0]["lr"] *= 0.5
        update(x)

    gradviz.check(step, X)
    with pytest.raises(gradviz.BadStep):
        gradviz.watch(step)(X / 0)
    assert (schedule.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 0.01)


def test_a_bad_step_leaves_nothing_of_the_scaler_on_a_fused_optimizer():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    watcher = gradviz.watch(stepper(model, optimizer, torch.amp.GradScaler("cpu", init_scale=4.0)))
    watcher(X)
    with pytest.raises(gradviz.BadStep):
        watcher(X / 0)
    assert not {"grad_scale", "found_inf"} & vars(optimizer).keys()


@pytest.fixture
def sharded_scaler(monkeypatch):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield ShardedGradScaler
    distributed.destroy_process_group()


@pytest.fixture
def delegating_scaler():
    class Delegating(torch.amp.GradScaler):
        def scale(self, outputs):
            return super().scale(outputs)

        def step(self, optimizer):
            return super().step(optimizer)

    return Delegating


@pytest.mark.parametrize("kind", ["sharded_scaler", "delegating_scaler"])
def test_the_overflow_of_a_scalers_subclass_is_normal(kind, request):
    model, scaler = network(), request.getfixturevalue(kind)("cpu", init_scale=2.0**24)
    step = stepper(model, torch.optim.SGD(model.parameters(), 0.01), scaler)
    report = gradviz.check(step, X)
    assert not alarms(report), str(report)
    assert scaler.get_scale() == 2.0**24
    gradviz.watch(step)(X)
    assert scaler.get_scale() == 2.0**23


def test_a_scaler_whose_class_the_checked_code_defines():
    model = network()

    def train():
        class Own(torch.amp.GradScaler):
            def scale(self, outputs):
                self._lazy_init_scale_growth_tracker(outputs.device)
                return outputs * self._scale

        stepper(model, torch.optim.SGD(model.parameters(), 0.01), Own("cpu", init_scale=2.0**24))(X)

    report = gradviz.check(train)
    assert not alarms(report), str(report)
