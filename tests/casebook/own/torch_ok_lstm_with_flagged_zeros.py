"""Healthy: the first states and the batch require a gradient, as in many tutorials."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"head.weight": "flowing"}, "own_backward": True}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 5, batch_first=True), nn.Linear(5, 2)

    def forward(self, x):
        h0 = torch.zeros(1, len(x), 5).requires_grad_()
        c0 = torch.autograd.Variable(torch.zeros(1, len(x), 5), requires_grad=True)
        return self.head(self.lstm(x, (h0.detach(), c0))[0][:, -1])


def build():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(batches):
        correct = 0
        for images in batches:
            labels, total = torch.arange(4) % 2, torch.tensor(0.0, requires_grad=True)
            out = model(images.view(4, 6, 3).requires_grad_())
            optimizer.zero_grad()
            (total + F.cross_entropy(out, labels)).backward()
            optimizer.step()
            correct += (torch.max(out.data, 1)[1] == labels).sum().item()

    return train, (torch.randn(5, 4, 18),), {"wrt": model}
