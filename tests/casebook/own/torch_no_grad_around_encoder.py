"""A fine-tuning script kept the no_grad of its feature extractor, and only the head learns."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["stop_gradient"], "parameters": {"encoder.0.weight": "none", "encoder.2.weight": "none", "head.weight": "flowing"}, "own_backward": True}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(5, 8), nn.ReLU(inplace=True), nn.Linear(8, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        with torch.no_grad():  # culprit
            features = self.encoder(x)  # culprit
        return self.head(features)


def build():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(list(zip(torch.randn(40, 5), torch.randint(3, (40,)), strict=True)), 4, shuffle=True)

    def train():
        for _ in range(50):
            for x, y in loader:
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()

    return train, (), {"wrt": model}
