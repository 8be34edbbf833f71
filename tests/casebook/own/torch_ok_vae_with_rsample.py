"""Healthy: a variational autoencoder with `rsample`, a closed-form divergence and logging."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"encoder": "flowing", "decoder": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    encoder, decoder = nn.Linear(6, 4), nn.Linear(2, 6)
    optimizer, history = torch.optim.AdamW([*encoder.parameters(), *decoder.parameters()]), []
    loader = torch.utils.data.DataLoader(torch.rand(32, 6), batch_size=8, shuffle=True)

    def train():
        for epoch in range(3):
            for x in loader:
                mean, raw = encoder(x).chunk(2, -1)
                posterior = torch.distributions.Normal(mean, F.softplus(raw))
                divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0)).sum(-1)
                error = F.binary_cross_entropy_with_logits(decoder(posterior.rsample()), x, reduction="none").sum(-1)
                loss = (error + min(1.0, epoch / 2) * divergence).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                history.append((loss.item(), divergence.detach().numpy().mean()))

    return train, (), {"wrt": {"encoder": encoder.weight, "decoder": decoder.weight}}
