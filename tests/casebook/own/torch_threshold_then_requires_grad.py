"""The predictions are thresholded, and the error is silenced by setting requires_grad on the loss."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["non_differentiable"], "parameters": {"weight": "none", "bias": "none"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        predicted = (model(x).sigmoid() > 0.5).float()  # culprit
        loss = F.mse_loss(predicted, y)
        loss.requires_grad = True
        loss.backward()
        optimizer.step()

    return step, (torch.randn(8, 4), torch.rand(8, 1).round()), {"wrt": model}
