"""An angular loss turns NaN as soon as a prediction is parallel to its target."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"weight": "nonfinite"}}


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(3, 3, bias=False), torch.eye(3)
    nn.init.eye_(model.weight)

    def loss():
        cosine = F.cosine_similarity(model(x), x[[0, 2, 1]])
        return torch.acos(cosine).mean()  # culprit

    return loss, (), {"wrt": model}
