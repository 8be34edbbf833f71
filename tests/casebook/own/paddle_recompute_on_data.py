"""The first block is recomputed to save memory. Its input is data, so it gets no gradient."""

import paddle
from paddle import nn

EXPECT = {"kind": ["stop_gradient", "not_recorded"], "parameters": {"block": "none", "head": "flowing"}}


def build():
    paddle.seed(0)
    block, head, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1), paddle.randn([3, 4])

    def step():
        hidden = paddle.distributed.fleet.utils.recompute(block, x)  # culprit
        return head(hidden).square().mean()

    return step, (), {"wrt": {"block": block[0].weight, "head": head.weight}}
