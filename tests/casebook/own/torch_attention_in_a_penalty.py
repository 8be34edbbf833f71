"""A gradient penalty goes through a fused attention kernel, which has no second derivative."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "raises": "RuntimeError"}


def build():
    torch.manual_seed(0)
    project = nn.Linear(8, 8)

    def loss(data):
        x = data.clone().requires_grad_()
        h = project(x)
        score = F.scaled_dot_product_attention(h, h, h).sum()  # culprit
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return slope.square().mean()

    return loss, (torch.randn(2, 2, 4, 8),), {"wrt": project}
