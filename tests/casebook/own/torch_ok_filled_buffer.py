"""Healthy: a decoder writes each step into an uninitialised buffer and edits views of it."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight_hh": "flowing", "1.weight": "flowing"}}


def build():
    torch.manual_seed(0)
    model, x = nn.ModuleList([nn.LSTMCell(3, 5), nn.Linear(5, 4)]), torch.randn(7, 2, 3)

    def step():
        outputs, state = torch.empty(7, 2, 5), None
        for t, frame in enumerate(x):
            state = model[0](frame, state)
            outputs[t] = state[0]
        boxes = model[1](outputs)
        centres = boxes[..., :2]
        centres.mul_(2.0)
        boxes[..., 2:] += 1.0
        return F.relu(boxes + 0.5, inplace=True).mean() + centres.sum()

    return step, (), {"wrt": model}
