"""`verify=True` on a device: quiet where its kernels are right, whatever they choose, and loud where not."""

import contextlib

import pytest
import torch
from device.programs import network, stepper
from support.cases import alarms
from support.device import DEVICE, meters, through_cpu
from support.on_torch import data
from torch import nn

import gradviz

aten = torch.ops.aten
X = data(4, 8).to(DEVICE)


@contextlib.contextmanager
def kernel(op, alter):
    """Gives the device a kernel for `op` that alters the CPU's results."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, through_cpu(lambda *args, **kwargs: alter(*op(*args, **kwargs))), "PrivateUse1")
        yield


def assert_quiet(loss):
    report = gradviz.check(loss, verify=True)
    assert not alarms(report), str(report)
    return report


def test_a_transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=True).to(DEVICE)
    assert not assert_quiet(lambda: layer(X.view(2, 2, 8))[..., 0].square().mean()).unchecked


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_loop_too_large_to_keep_is_compared_all_the_same(is_wrong):
    model, x = network(128), data(1024, 128).to(DEVICE)
    step = stepper(model, torch.optim.SGD(model.parameters(), 0.01))

    def train():
        for _ in range(5):
            step(x + x.topk(2)[0].mean())

    with kernel(aten.topk.default, lambda values, places: (values + is_wrong, places)):
        report = gradviz.check(train, verify=True)
    assert [report.nodes[finding.node].op for finding in alarms(report)] == ["topk"] * is_wrong, str(report)
    assert [sentence for sentence in report.unchecked if "training loop" not in sentence] == []


class Square(torch.autograd.Function):
    """Its rule forgets the factor 2."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0]


def test_a_device_without_float64_still_tells_right_from_wrong():
    model = network()
    meters.refuses_float64 = 1
    assert not assert_quiet(lambda: model(X)).unchecked
    report = gradviz.check(lambda: Square.apply(model(X)).mean(), verify=True)
    assert [finding.kind for finding in alarms(report)] == ["wrong_gradient"], str(report)


@torch.library.custom_op("gradviz_tests::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.randn_like(x)


def filled_in_parts(h):
    out = torch.empty_like(h)
    out[:2] = h[:2]
    out[2:] = h[2:]
    return out


@pytest.mark.parametrize(
    "middle",
    [
        filled_in_parts,
        lambda h: h + torch.randn_like(h),
        lambda h: h + h.new_empty(8).uniform_(),
        lambda h: h + torch.rand(8, device=h.device),
        lambda h: h + noise(h.detach()),
        lambda h: torch.as_tensor(h, dtype=torch.float64, device=DEVICE).float(),
        lambda h: h.cpu().sin().to(DEVICE),
    ],
)
def test_calls_that_draw_name_the_device_or_leave_memory_unset(middle):
    model = network()
    assert_quiet(lambda: model[2:](middle(model[:2](X))).square().mean())


def product_of(left, _, right):
    return left @ right.mT


# The op, another right answer, a wrong one, and a loss that does not depend on the choice.
SVD = aten._linalg_svd.default, lambda u, s, v: (-u, s, -v), lambda u, s, v: (-u, s, v)
FACTORISATIONS = {
    "linalg.svd": (*SVD, lambda w: torch.linalg.svd(w[:3])[2][0].square()),
    "svd": (*SVD, lambda w: product_of(*torch.svd(w[:, :3]))),
    "eigh": (
        aten._linalg_eigh.default,
        lambda values, vectors: (values, -vectors),
        lambda values, vectors: (values, vectors.flip(-1)),
        lambda w: torch.linalg.eigh(w + w.T)[1].square(),
    ),
    "eig": (
        aten.linalg_eig.default,
        lambda values, vectors: (values.flip(-1), 1j * vectors.flip(-1)),
        lambda values, vectors: (values.flip(-1), vectors),
        lambda w: torch.linalg.eig(w)[1].abs().sum(-1),
    ),
    "qr": (aten.linalg_qr.default, lambda q, r: (-q, -r), lambda q, r: (-q, r), lambda w: torch.linalg.qr(w)[0] ** 2),
    "topk": (
        aten.topk.default,
        lambda values, places: (values.flip(-1), places.flip(-1)),
        lambda values, places: (values + 1, places),
        lambda w: w.topk(2, sorted=False)[0].sum(-1),
    ),
}


@pytest.mark.parametrize("name", FACTORISATIONS)
def test_a_free_sign_phase_or_order_is_no_fault_but_a_wrong_factor_is(name):
    op, also_right, wrong, function = FACTORISATIONS[name]
    matrix = data(4, 4).to(DEVICE)
    w = nn.Parameter(matrix.clone())
    with kernel(op, also_right):
        assert_quiet(lambda: function(w).sin().sum())
    with kernel(op, wrong):  # without a gradient through it, so that finite differences cannot find it
        report = gradviz.check(lambda: function(matrix).sin().sum() * w.sum(), verify=True)
    assert any("on the CPU" in finding.message for finding in alarms(report)), str(report)
