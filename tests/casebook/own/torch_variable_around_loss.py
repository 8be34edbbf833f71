"""Old code silences "does not require grad" by wrapping the loss in a Variable."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["left_graph"], "parameters": {"weight": "none", "bias": "none"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.RMSprop(model.parameters())

    def step(x, y):
        loss = F.nll_loss(model(x).log_softmax(1), y)
        loss = torch.autograd.Variable(loss, requires_grad=True)  # culprit
        loss.backward()
        optimizer.step()

    return step, (torch.randn(8, 4), torch.randint(3, (8,))), {"wrt": model}
