"""A frozen feature network is run in inference mode, on the generated image too."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["stop_gradient", "not_recorded", "non_differentiable"], "parameters": {"weight": "none"}}


def build():
    torch.manual_seed(0)
    generator, features = nn.Linear(4, 6), nn.Linear(6, 3).requires_grad_(False)

    def loss(z, real):
        fake = generator(z)
        with torch.inference_mode():  # culprit
            ours, theirs = features(fake), features(real)  # culprit
        return F.l1_loss(ours, theirs)

    return loss, (torch.randn(8, 4), torch.randn(8, 6)), {"wrt": generator}
