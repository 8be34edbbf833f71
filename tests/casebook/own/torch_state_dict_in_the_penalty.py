"""A proximal term reads the weights through `state_dict`, which detaches them."""

import torch
from torch import nn

EXPECT = {"kind": ["stop_gradient", "left_graph", "not_recorded"], "parameters": {"weight": "none"}}


def build():
    torch.manual_seed(0)
    model, anchor = nn.Linear(4, 2), {"weight": torch.ones(2, 4), "bias": torch.ones(2)}

    def loss():
        current = model.state_dict()  # culprit
        return sum((current[name] - anchor[name]).square().sum() for name in anchor)

    return loss, (), {"wrt": model}
