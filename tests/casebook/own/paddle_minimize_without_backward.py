"""Code ported from static mode calls minimize, which in dynamic mode takes no gradient."""

import paddle
from paddle import nn

EXPECT = {"kind": ["not_optimized"], "parameters": {}}


def build():
    paddle.seed(0)
    model, x = nn.Linear(3, 1), paddle.randn([4, 3])
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())

    def step():
        loss = model(x).square().mean()  # culprit
        optimizer.minimize(loss)  # culprit
        return loss

    return step, (), {}
