"""A recurrent state is kept from batch to batch with its graph."""

import paddle
from paddle import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "own_backward": True, "raises": "SystemError"}


def build():
    paddle.seed(0)
    cell = nn.Linear(3, 3)
    optimizer = paddle.optimizer.SGD(0.1, parameters=cell.parameters())

    def train():
        state = paddle.zeros([2, 3])
        for batch in paddle.randn([4, 2, 3]):
            state = paddle.tanh(cell(state) + batch)  # culprit
            state.square().mean().backward()  # culprit
            optimizer.step()
            optimizer.clear_grad()

    return train, (), {}
