"""A quaternion is normalised by assigning to a slice of the output."""

import torch
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError"}


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(5, 7), torch.randn(2, 3, 5)

    def step():
        pose = model(x)
        pose[..., :3] += 1.0
        pose[..., 3:] = pose[..., 3:] / pose[..., 3:].norm(dim=-1, keepdim=True)  # culprit
        return pose.square().mean()

    return step, (), {"wrt": model}
