"""backward() did nothing, so the loss was wrapped in to_tensor with stop_gradient=False. It still does not train."""

import paddle
from paddle import nn

EXPECT = {"kind": ["left_graph"], "parameters": {"w": "none"}, "own_backward": True}


def build():
    paddle.seed(0)
    model = nn.Linear(3, 1)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    x, y = paddle.randn([8, 3]), paddle.randn([8, 1])

    def train():
        for _ in range(50):
            errors = [(model(row) - wanted).square().sum() for row, wanted in zip(x, y, strict=True)]
            loss = paddle.to_tensor(errors, stop_gradient=False).mean()  # culprit
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()

    return train, (), {"wrt": {"w": model.weight}}
