"""Healthy: an unfrozen teacher under no_grad, pseudo-labels and a confidence mask."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    student, teacher = nn.Linear(4, 3), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).eval()
    optimizer = torch.optim.SGD(student.parameters(), 0.1)

    def step(x):
        with torch.no_grad():
            soft = (teacher(x) / 2).softmax(-1)
        logits = student(x)
        confidence, guess = logits.detach().softmax(-1).max(-1)
        own = (F.cross_entropy(logits, guess, reduction="none") * confidence.ge(0.95).float()).mean()
        (F.kl_div((logits / 2).log_softmax(-1), soft, reduction="batchmean") + own).backward()
        optimizer.step()

    return step, (torch.randn(8, 4),), {"wrt": student}
