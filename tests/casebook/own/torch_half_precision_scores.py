"""Under autocast the product of two large activations overflows float16."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"weight": "nonfinite"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model, scaler = nn.Linear(16, 16), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        with torch.autocast("cpu", torch.float16):
            h = model(x)
            scores = h @ h.T  # culprit
            loss = F.cross_entropy(scores / 4, torch.arange(6))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step, (300 * torch.randn(6, 16),), {"wrt": model}
