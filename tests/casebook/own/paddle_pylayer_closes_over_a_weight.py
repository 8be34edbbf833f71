"""A PyLayer uses a parameter that is not among its arguments."""

import paddle
from paddle import nn

EXPECT = {"kind": ["non_differentiable", "not_recorded"], "parameters": {"gain": "none", "first": "flowing"}}


def build():
    paddle.seed(0)
    first, gain, x = nn.Linear(3, 3), paddle.create_parameter([3], "float32"), paddle.randn([4, 3])

    class Gain(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, h):
            return h * gain  # culprit

        @staticmethod
        def backward(ctx, upstream):
            return upstream * gain

    def step():
        return Gain.apply(first(x)).square().mean()  # culprit

    return step, (), {"wrt": {"gain": gain, "first": first.weight}}
