"""`torch.normal` passes zeros to its mean and deviation."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["zero_gradient", "non_differentiable"], "parameters": {"encoder": "zero", "decoder": "flowing"}}


def build():
    torch.manual_seed(0)
    encoder, decoder, x = nn.Linear(4, 4), nn.Linear(2, 4), torch.randn(8, 4)

    def loss():
        mean, log_spread = encoder(x).chunk(2, -1)
        z = torch.normal(mean, log_spread.exp())  # culprit
        return F.mse_loss(decoder(z), x)

    return loss, (), {"wrt": {"encoder": encoder.weight, "decoder": decoder.weight}}
