"""A variational encoder draws with sample(), so the reconstruction never reaches it."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["stop_gradient", "non_differentiable"], "parameters": {"encoder": "none", "decoder": "flowing"}}


def build():
    torch.manual_seed(0)
    encoder, decoder, x = nn.Linear(6, 4), nn.Linear(2, 6), torch.randn(8, 6)

    def step():
        mean, spread = encoder(x).chunk(2, -1)
        z = torch.distributions.Normal(mean, spread.exp()).sample()  # culprit
        return F.mse_loss(decoder(z), x)

    return step, (), {"wrt": {"encoder": encoder.weight, "decoder": decoder.weight}}
