"""Healthy: a compiled network with a branch on its data, spectral and weight normalisation, and L-BFGS."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


@paddle.jit.to_static(full_graph=True, backend=None)
def squash(h):
    if h.mean() > 0:
        return paddle.tanh(h)
    return F.sigmoid(h)


def build():
    paddle.seed(0)
    first, second = nn.utils.spectral_norm(nn.Linear(3, 4)), nn.utils.weight_norm(nn.Linear(4, 2))
    optimizer = paddle.optimizer.LBFGS(0.1, max_iter=2, parameters=first.parameters() + second.parameters())
    x = paddle.randn([6, 3])

    def closure():
        optimizer.clear_grad()
        loss = (second(squash(first(x))) - 1).square().mean()
        loss.backward()
        return loss

    return lambda: optimizer.step(closure), (), {}
