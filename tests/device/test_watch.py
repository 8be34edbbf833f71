"""`watch` on a device: the replay draws the same numbers, and undoing a step takes next to none of its memory."""

import pytest
import torch
from device.programs import bits, network, stepper
from support.cases import alarms
from support.device import DEVICE, live_bytes, metered, meters
from support.on_torch import data
from torch import nn

import gradviz
from gradviz.record import renewal

X = data(4, 8).to(DEVICE)


@pytest.mark.parametrize("has_own_generator", [False, True])
def test_the_replay_draws_what_the_bad_step_drew(has_own_generator):
    model = network(8, 1, nn.Dropout(0.5))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    generator = torch.Generator(DEVICE) if has_own_generator else None

    def step():
        optimizer.zero_grad()
        (model(X).sum() * torch.log(torch.rand((), device=DEVICE, generator=generator) - 0.1)).backward()
        optimizer.step()

    for seed in range(4):
        (generator or torch).manual_seed(seed)
        watcher = gradviz.watch(step)
        with pytest.raises(gradviz.BadStep) as bad:
            for _ in range(300):
                watcher()
        report = bad.value.report
        assert [report.nodes[finding.node].op for finding in alarms(report)] == ["log"], str(report)


def test_a_device_without_float64_still_has_its_matrices_watched():
    w = nn.Parameter(torch.diag(torch.tensor([1.0, 1e-7])).to(DEVICE))
    optimizer = torch.optim.SGD([w], 0.0)
    meters.refuses_float64 = 1
    with pytest.warns(RuntimeWarning, match="condition"):
        gradviz.watch(stepper(lambda _: torch.linalg.slogdet(w)[1], optimizer))(X)


def stepping_inside_backward():
    model = network()
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    return lambda x: model(x).square().mean().backward(), lambda: bits(model, *optimizers.values())


@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.parametrize("small_model", [0, renewal.SMALL_MODEL])
def test_optimizers_that_step_on_autograds_thread_are_undone(good_steps, small_model, monkeypatch):
    monkeypatch.setattr(renewal, "SMALL_MODEL", small_model)
    step, read_state = stepping_inside_backward()
    watcher = gradviz.watch(step)
    for _ in range(good_steps):
        watcher(X)
    before = read_state()
    with pytest.raises(gradviz.BadStep):
        watcher(X / 0)
    assert read_state() == before


def test_a_check_sees_and_puts_back_optimizers_that_step_inside_backward():
    step, read_state = stepping_inside_backward()
    step(X)
    before = read_state()
    report = gradviz.check(step, X)
    assert report.ok, str(report)
    assert all(parameter.change > 0 for parameter in report.parameters.values())
    assert read_state() == before


class Large:
    """A model of 6 MB. With two optimizers, its weights and their state are copied at every step."""

    def __init__(self, optimizers):
        self.model, self.x = network(512, 6), data(32, 512).to(DEVICE)
        weights = list(self.model.parameters())
        self.optimizers = [torch.optim.Adam(weights[start::optimizers]) for start in range(optimizers)]
        self.step = stepper(self.model, *self.optimizers)
        self.step(self.x)
        with metered() as plain:
            self.step(self.x)
        self.peak = plain.peak_bytes

    def bits(self):
        return bits(self.model, *self.optimizers)


@pytest.mark.parametrize("optimizers", [1, 2])
def test_a_nearly_full_device_is_watched_and_its_bad_step_undone(optimizers):
    others = live_bytes()
    training = Large(optimizers)
    meters.capacity = int(others + 1.25 * (training.peak - others))
    watcher = gradviz.watch(training.step)
    for _ in range(4):
        watcher(training.x)
    before = training.bits()
    with pytest.raises(gradviz.BadStep) as bad:
        watcher(training.x / 0)
    assert [finding.kind for finding in alarms(bad.value.report)] == ["nonfinite_forward"], str(bad.value.report)
    assert "The step was undone." in str(bad.value)
    if optimizers == 1:  # the gradients that `zero_grad` threw away were not copied
        training.model.zero_grad()
        before = [old if new else None for old, new in zip(before, training.bits(), strict=True)]
    assert training.bits() == before


def test_a_nearly_full_device_goes_back_to_the_copy_on_the_host(monkeypatch):
    monkeypatch.setattr(renewal, "SHARE_OF_TIME", 1e-9)
    others = live_bytes()
    training = Large(optimizers=1)
    meters.capacity = int(others + 1.25 * (training.peak - others))
    watcher = gradviz.watch(training.step)
    watcher(training.x)
    training.model.zero_grad()
    before = training.bits()
    for _ in range(2):
        watcher(training.x)
    training.optimizers[0].param_groups[0]["lr"] = float("nan")
    with pytest.raises(gradviz.BadStep, match=r"At step 3, the update .* before step 1\."):
        watcher(training.x)
    assert training.bits() == before


def test_a_bad_first_step_is_undone_from_the_host():
    training = Large(optimizers=1)
    training.model[0].bias.data[0] = -0.0
    before = training.bits()

    def step(x):
        training.model[0].bias.data[0] = 0.0
        training.step(x)
        training.step(x / 0)

    with pytest.raises(gradviz.BadStep):
        gradviz.watch(step)(training.x)
    assert training.bits() == before


@pytest.mark.parametrize("optimizers", [1, 2])
def test_with_memory_to_spare_no_weights_cross_to_the_host_after_the_first_steps(optimizers, monkeypatch):
    monkeypatch.setattr(renewal, "SHARE_OF_TIME", 1e-9)  # so that a stalled machine earns no renewal
    training = Large(optimizers)
    watcher = gradviz.watch(training.step)
    for _ in range(2):
        watcher(training.x)
    with metered() as used:
        watcher(training.x)
    assert used.bytes_to_host < 1000
    assert used.syncs <= 2 * optimizers
