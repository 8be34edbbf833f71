"""Whitening starts from a covariance with equal eigenvalues."""

import torch
from torch import nn

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"w": "nonfinite"}}


def build():
    torch.manual_seed(0)
    w, x = nn.Parameter(torch.eye(3)), torch.randn(8, 3)

    def loss():
        values, vectors = torch.linalg.eigh(w @ w.T)  # culprit
        return (x @ vectors / values.sqrt() - 1).square().mean()

    return loss, (), {"wrt": {"w": w}}
