"""Recurrent layers' dropout, against a model of what `get_dropout_state` in PyTorch's cudnn/RNN.cpp does.

cuDNN draws from a stream of its own. PyTorch seeds that from the device's generator on first use, and again after each
time that the generator is set. No cuDNN runs here.
"""

import pytest
import torch
from support.device import DEVICE
from support.on_torch import data, ids_of
from torch import nn

import gradviz

X = data(5, 2, 4).to(DEVICE)


@pytest.fixture(autouse=True)
def _cudnn(monkeypatch):
    stream, set_rng_state = [], torch.fake.set_rng_state

    def restart(*args):
        stream.clear()
        set_rng_state(*args)

    def rnn_tanh(x, hidden, weights, has_biases, layers, rate, is_training, *_):
        for weight in weights:
            x = torch.tanh(x @ weight) if weight.ndim == 2 else x + weight
        if is_training and rate:
            stream[:] = stream or [torch.Generator().manual_seed(torch.randint(2**30, (), device=DEVICE).item())]
            x = x * (torch.rand(x.shape, generator=stream[0]) > rate).to(x)
        return x, hidden.clone()

    monkeypatch.setattr(torch.fake, "set_rng_state", restart)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: tensor is X)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("rnn_tanh.input", rnn_tanh, "AutogradPrivateUse1")
        yield


def layer():
    torch.manual_seed(0)
    torch.fake.set_rng_state(torch.fake.get_rng_state())
    return nn.RNN(4, 4, 2, dropout=0.5).to(DEVICE)


def test_the_report_says_that_it_is_not_put_back_and_a_toggle_gets_the_same_masks():
    rnn, offset = layer(), nn.Parameter(torch.ones((), device=DEVICE))
    rnn(X)
    report = gradviz.check(lambda: rnn(X)[0].sum() + offset.cos())
    assert any("cuDNN" in sentence for sentence in report.unchecked), report.unchecked
    toggled = report.rerun(stop=ids_of(report, "cos"))
    name = next(name for name in report.parameters if name.endswith("bias_hh_l1"))
    assert toggled.parameters[name].norm == pytest.approx(report.parameters[name].norm)


def test_a_check_that_draws_nothing_leaves_the_later_masks_alone():
    def later_output(is_checked):
        rnn = layer()
        rnn(X)
        if is_checked:
            assert not gradviz.check(lambda: rnn.eval()(X)[0].sum()).unchecked
        return rnn(X)[0].tolist()

    assert later_output(is_checked=True) == later_output(is_checked=False)
