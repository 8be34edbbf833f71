"""A detector's box loss is the mean over no boxes."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {}}


def build():
    torch.manual_seed(0)
    model, x, labels = nn.Linear(4, 3), torch.randn(8, 4), torch.zeros(8)

    def loss():
        out = model(x)
        boxes = out[labels > 0, 1:]  # culprit
        regression = F.smooth_l1_loss(boxes, torch.ones_like(boxes))  # culprit
        return F.binary_cross_entropy_with_logits(out[:, 0], labels) + regression

    return loss, (), {"wrt": model}
