"""Healthy: a denoiser whose modulation and last layer start at zero, with an averaged copy."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"out.weight": "flowing"}}


def build():
    torch.manual_seed(0)
    model = nn.ModuleDict({"time": nn.Embedding(10, 6), "modulate": nn.Linear(6, 12), "body": nn.Linear(6, 6), "out": nn.Linear(6, 6)})
    for p in (*model.modulate.parameters(), *model.out.parameters()):
        nn.init.zeros_(p)

    def loss(x):
        t, noise = torch.randint(10, (8,)), torch.randn_like(x)
        scale, gate = model.modulate(F.silu(model.time(t))).chunk(2, -1)
        h = x + t[:, None] / 10 * noise
        h = h + gate * model.body(F.layer_norm(h, [6]) * (1 + scale))
        return F.mse_loss(model.out(h), noise)

    return loss, (torch.randn(8, 6),), {"wrt": model}
