"""A layer trains in dynamic mode, and raises under to_static because it reads a tensor's value."""

import numpy as np
import paddle
from paddle import nn

EXPECT = {"kind": ["mode_mismatch"], "parameters": {}}


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x):
        peak = np.abs(np.array(x.tolist())).max()  # culprit
        return self.linear(x / float(peak))


def build():
    paddle.seed(0)
    net, x = paddle.jit.to_static(Net(), full_graph=True, backend=None), paddle.randn([4, 3])
    return lambda: net(x).square().mean(), (), {}
