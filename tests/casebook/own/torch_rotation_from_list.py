"""A rotation matrix is assembled with torch.Tensor from a learned angle."""

import torch

EXPECT = {"kind": ["left_graph"], "parameters": {"angle": "none", "shift": "flowing"}}


def build():
    torch.manual_seed(0)
    angle, shift = torch.tensor(0.3, requires_grad=True), torch.zeros(2, requires_grad=True)
    points, wanted = torch.randn(9, 2), torch.randn(9, 2)

    def step():
        c, s = angle.cos(), angle.sin()
        rotation = torch.Tensor([[c, -s], [s, c]])  # culprit
        return (points @ rotation + shift - wanted).square().mean()

    return step, (), {"wrt": {"angle": angle, "shift": shift}}
