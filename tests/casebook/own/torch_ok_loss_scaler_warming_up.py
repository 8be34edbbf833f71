"""Healthy: the first scaled steps overflow float16, and the scaler skips them."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model, scaler = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train(x, y):
        for _ in range(100):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(x), y) + F.mse_loss(model(-x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()

    return train, (torch.randn(32, 6), 2 + torch.randn(32, 1)), {"wrt": model}
