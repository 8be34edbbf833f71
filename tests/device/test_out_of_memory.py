"""A device that is too small. The oracle is the plain step under the same capacity."""

import math

import pytest
import torch
from support.cases import alarms
from support.device import DEVICE, live_bytes, metered, meters
from torch import nn

import gradviz
from gradviz.record.run import is_checking


class Training:
    """A step of Adam that has run before, with the bytes that it holds between steps and adds during one."""

    def __init__(self, rows=512, width=128):
        torch.manual_seed(0)
        blocks = (layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh()))
        self.model = nn.Sequential(*blocks, nn.Linear(width, 1)).to(DEVICE)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.x, self.y = torch.randn(rows, width).to(DEVICE), torch.randn(rows, 1).to(DEVICE)
        self.step()
        self.resting = live_bytes()
        with metered() as used:
            self.step()
        self.added = used.peak_bytes - self.resting

    def loss(self, rows=None):
        return (self.model(self.x[:rows]) - self.y[:rows]).square().mean()

    def step(self, rows=None):
        self.loss(rows).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def leave_room(self, share):
        meters.capacity = self.resting + int(share * self.added)

    def state(self):
        slots = (tensor for state in self.optimizer.state.values() for tensor in state.values())
        return [tensor.detach().cpu().clone() for tensor in (*self.model.parameters(), *slots)]


def is_same(first, second):
    return all(torch.equal(*pair) for pair in zip(first, second, strict=True))


def only_shortage(report):
    assert [finding.kind for finding in alarms(report)] == ["out_of_memory"] and not report.ok, str(report)
    return alarms(report)[0]


@pytest.mark.parametrize("target", ["step", "loss"])
@pytest.mark.parametrize(("rows", "width"), [(512, 128), (8, 256)], ids=["activations", "weights"])
def test_wherever_memory_runs_out_that_is_the_one_finding_and_training_goes_on(target, rows, width):
    training = Training(rows, width)
    outcomes = []
    for share in (0.01, 0.4, 0.8, 0.95, 1.0, 1.25, 1.5, 2, 20):
        before = training.state()
        training.leave_room(share)
        report = gradviz.check(getattr(training, target))
        outcomes.append(report.ok)
        if not report.ok:
            assert "on the device" in only_shortage(report).message
        assert is_same(before, training.state())
        training.leave_room(max(share, 1.02))  # a few small tensors may stay
        training.step()
        report.close()
    assert not outcomes[0] and outcomes[-1]


def test_the_finding_names_the_line_and_the_largest_tensor_and_its_advice_works(tmp_path):
    training = Training(rows=2048)
    training.leave_room(0.5)
    with pytest.raises(torch.OutOfMemoryError):
        training.step()
    report = gradviz.check(training.step)
    finding = only_shortage(report)
    assert "self.model(" in finding.source.code and report.nodes[finding.node].op in ("linear", "tanh")
    assert "A request for 1.0 MiB" in finding.message and "2048×128 float32 (1.0 MiB)" in finding.message
    assert "smaller batch" in finding.fix and gradviz.check(training.step, 16).ok
    report.save(tmp_path / "report.json")
    assert only_shortage(gradviz.load(tmp_path / "report.json")).message == finding.message


def test_an_optimizer_without_room_for_its_state():
    training = Training(rows=2, width=256)
    training.optimizer = torch.optim.Adam(training.model.parameters())
    training.resting = live_bytes()
    training.leave_room(1.3)
    finding = only_shortage(gradviz.check(training.step))
    assert "optimizer.step()" in finding.source.code and "optimizer" in finding.fix


def test_a_step_that_fits_without_the_check_is_not_blamed():
    training = Training(rows=256)
    training.leave_room(1.0)
    training.step()
    finding = only_shortage(gradviz.check(training.step))
    assert "gradviz" in finding.message and "The check ran out of memory" in finding._title


def test_gradients_from_before_come_back_on_a_full_device():
    training = Training(rows=2048)
    training.loss().backward()
    before = [parameter.grad.cpu() for parameter in training.model.parameters()]
    training.resting = live_bytes()
    training.leave_room(0.1)
    only_shortage(gradviz.check(lambda: (training.optimizer.zero_grad(), training.step())))
    assert is_same(before, [parameter.grad.cpu() for parameter in training.model.parameters()])


def test_a_watched_backward_pass_raises_as_it_would_alone():
    training = Training(rows=2, width=256)
    step = gradviz.watch(training.step)
    step()
    training.resting = live_bytes()
    training.leave_room(0.2)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        step()
    assert any(entry.name == "backward" for entry in caught.traceback)
    meters.capacity = 0
    step()


def test_a_replay_that_does_not_fit_still_gives_a_bad_step():
    training = Training()

    def step(scale):
        if is_checking():  # as when another process has taken the memory by the time of the replay
            training.leave_room(0.3)
        loss = training.loss() * scale
        loss.backward()
        training.optimizer.step()
        training.optimizer.zero_grad()

    watched = gradviz.watch(step)
    watched(1.0)
    before = training.state()
    with pytest.raises(gradviz.BadStep, match="the loss was NaN") as caught:
        watched(math.nan)
    only_shortage(caught.value.report)
    assert "It ran out of memory" in " ".join(caught.value.report.unchecked)
    assert is_same(before, training.state())
