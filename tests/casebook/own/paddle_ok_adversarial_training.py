"""Healthy: an attack takes gradients for the image, and the model then trains on the result."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": [], "parameters": {"w": "flowing"}, "own_backward": True}


def build():
    paddle.seed(0)
    model, x, y = nn.Linear(4, 3), paddle.randn([5, 4]), paddle.randint(0, 3, [5])
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())

    def step():
        attacked = x.clone()
        for _ in range(3):
            attacked.stop_gradient = False
            F.cross_entropy(model(attacked), y).backward()
            attacked = (attacked + 0.01 * attacked.grad.sign()).detach()
        optimizer.clear_grad()
        F.cross_entropy(model(attacked), y).backward()
        optimizer.step()

    return step, (), {"wrt": {"w": model.weight}}
