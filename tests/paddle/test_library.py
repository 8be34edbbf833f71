"""Recording changes no result, replaying gives the same gradients, and `verify` accepts Paddle's own rules."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import gradviz


def written(x):
    y = x * 1
    y[1:3, ::2] = x[0, :2] * 2
    y[y > 1] = 0.5
    return y.scale_(3.0)


def positive(x):
    return x @ x.T + paddle.eye(4)


LABELS = np.array([0, 2, 1, 3])
FUNCTIONS = {
    "reflected": lambda x: (2 - x) / (3 + x * x) + 2**x + 1 / (x * x + 1) + x % 0.7 - (-x),
    "indexing": lambda x: x[1:, None, ::2].sum() + x[[0, 0, 2]].mean() + x[x > 0].sum() + x[..., -1] + x[...][0],
    "tensor indices": lambda x: x[paddle.to_tensor(1) :, paddle.to_tensor([0, 3])],
    "written": written,
    "lists": lambda x: paddle.stack([paddle.concat([x, x]).split(2)[1], *x.tile([2, 1]).chunk(2)]) * x,
    "unbind": lambda x: x.unbind()[2] * next(iter(x)),
    "views": lambda x: x.T.reshape([2, 8]).flatten().unsqueeze(0).expand([2, 16]).contiguous() + x.view([16]),
    "sorting": lambda x: paddle.topk(x, 2)[0].sum() + x.sort()[:, 0] + x.max(axis=0) + paddle.median(x, axis=0),
    "gathering": lambda x: paddle.take_along_axis(x, x.argsort(), 1) + paddle.gather(x, paddle.to_tensor(LABELS)),
    "einsum": lambda x: paddle.einsum("ij,kj->ik", x, x),
    "where": lambda x: paddle.where(x > 0, x, 0.1 * x) + x.masked_fill(x < -1, 0.0) + x.clip(-0.5, 0.5),
    "reductions": lambda x: x.logsumexp(0) + x.var(1) + x.norm(axis=0) + x.cumsum(0)[2] + x.prod(0),
    "matrices": lambda x: paddle.linalg.cholesky(positive(x)) + paddle.linalg.solve(positive(x), x),
    "spectra": lambda x: paddle.linalg.eigvalsh(positive(x)) + paddle.linalg.svd(x)[1] + paddle.linalg.slogdet(x)[1],
    "fourier": lambda x: paddle.fft.rfft(x).abs(),
    "cross entropy": lambda x: (
        F.cross_entropy(x, paddle.to_tensor(LABELS)) + F.cross_entropy(x, F.softmax(x.T).detach(), soft_label=True)
    ),
    "other losses": lambda x: F.nll_loss(F.log_softmax(x), paddle.to_tensor(LABELS)) + F.smooth_l1_loss(x, x.T * 2),
    "binary losses": lambda x: F.binary_cross_entropy(F.sigmoid(x), paddle.eye(4)) + F.kl_div(x, paddle.eye(4)),
    "norms": lambda x: nn.LayerNorm(4)(x) * nn.BatchNorm1D(4)(x) + nn.GroupNorm(2, 4)(x) + F.normalize(x),
    "images": lambda x: F.max_pool2d(F.interpolate(nn.Conv2D(1, 2, 3, padding=1)(x[None, None]), scale_factor=2), 3),
    "dropout": lambda x: F.dropout(x) + F.gumbel_softmax(x) + F.rrelu(x),
    "recurrent": lambda x: nn.LSTM(4, 4, 2, dropout=0.2)(x[None])[0] + nn.GRU(4, 4)(x[None])[1],
    "attention": lambda x: nn.MultiHeadAttention(4, 2)(x[None]),
    "embedding": lambda x: F.embedding(paddle.to_tensor(LABELS), x) * F.embedding(paddle.to_tensor([1]), x),
    "half": lambda x: x.astype("bfloat16").astype("float64").tanh() + x.astype("float16").astype("float64"),
    "distributions": lambda x: (
        paddle.distribution.Normal(x, x.exp()).rsample([]) + paddle.distribution.Normal(x, x.exp()).log_prob(x.T)
    ),
    "scatter": lambda x: paddle.scatter(x, paddle.to_tensor([1]), x[:1] * 2) + F.pad(x[:2], [1, 1, 0, 0]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    x, behind = paddle.randn([4, 4]), paddle.randn([])
    x.stop_gradient = behind.stop_gradient = False

    def loss():
        paddle.seed(1)
        result = FUNCTIONS[name](x).astype("float32")
        return (result * paddle.linspace(-1, 2, result.size).reshape(result.shape)).sum() + behind.detach() * behind

    report = gradviz.check(loss, wrt={"x": x}, verify=True)
    assert report.ok and x.grad is None, str(report)
    assert not any(node.label == "computed unseen" for node in report._trace.nodes)
    stop = [node.id for node in report.nodes.values() if node.op == "detach"][-1]
    replayed = report.rerun(release=[stop])
    plain = loss()
    plain.backward()
    assert report.loss == pytest.approx(plain.item(), rel=1e-6)
    for each in (report, replayed):
        assert each.parameters["x"].norm == pytest.approx(np.linalg.norm(x.grad), rel=1e-5)
