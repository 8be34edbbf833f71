"""Healthy: a teacher that follows the student by a moving average, under no_grad."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    student = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 3))
    teacher, optimizer, history = copy.deepcopy(student), torch.optim.AdamW(student.parameters()), []

    def train(x, y):
        for _ in range(100):
            with torch.no_grad():
                soft = teacher(x + 0.1 * torch.randn_like(x)).softmax(-1)
            logits = student(x)
            loss = F.cross_entropy(logits, y) + F.kl_div(logits.log_softmax(-1), soft, reduction="batchmean")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.append((loss.item(), (logits.argmax(1) == y).float().mean().item()))
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.data.mul_(0.99).add_(fast.data, alpha=0.01)

    return train, (torch.randn(8, 4), torch.randint(3, (8,))), {"wrt": student}
