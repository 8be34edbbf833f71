"""A transcript is longer than its audio, so the CTC loss is infinite."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"weight": "nonfinite"}}


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 5), torch.randn(4, 2, 4)

    def loss():
        log_p = model(x).log_softmax(-1)
        return F.ctc_loss(log_p, torch.randint(1, 5, (2, 6)), [4, 4], [2, 6])  # culprit

    return loss, (), {"wrt": model}
