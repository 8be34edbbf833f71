"""A temperature is created anew in every forward pass, after the optimizer was built."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["not_optimized"], "parameters": {}, "own_backward": True}


class Head(nn.Layer):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 3)

    def forward(self, x):
        start = nn.initializer.Constant(2.0)
        temperature = paddle.create_parameter([1], "float32", default_initializer=start)  # culprit
        return self.project(x) / temperature  # culprit


def build():
    paddle.seed(0)
    head, x = Head(), paddle.randn([4, 4])
    optimizer = paddle.optimizer.AdamW(parameters=head.parameters())

    def train():
        for _ in range(9):
            F.cross_entropy(head(x), paddle.to_tensor([0, 1, 2, 0])).backward()
            optimizer.step()
            optimizer.clear_grad()

    return train, (), {}
