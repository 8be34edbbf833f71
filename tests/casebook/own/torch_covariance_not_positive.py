"""A kernel matrix of duplicate points cannot be factorised."""

import torch
from torch import nn

EXPECT = {"kind": ["forward_error", "ill_conditioned"], "parameters": {}, "raises": "LinAlgError"}


def build():
    torch.manual_seed(0)
    scale, x = nn.Parameter(torch.tensor(1.0)), torch.tensor([0.0, 1.0, 1.0, 2.0])

    def loss():
        kernel = torch.exp(-((x[:, None] - x) / scale).square())
        factor = torch.linalg.cholesky(kernel)  # culprit
        return factor.diagonal().log().sum()

    return loss, (), {"wrt": {"scale": scale}}
