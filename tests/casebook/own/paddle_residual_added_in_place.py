"""An in-place residual overwrites the activation that its own derivative needs."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError"}


def build():
    paddle.seed(0)
    layer, x = nn.Linear(4, 4), paddle.randn([3, 4])

    def step():
        out = F.relu(layer(x))
        out.add_(x)  # culprit
        return out.square().mean()

    return step, (), {"wrt": layer}
