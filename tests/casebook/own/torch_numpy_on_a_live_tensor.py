"""A SciPy-style loss is handed the prediction itself."""

import numpy as np
import torch
from torch import nn

EXPECT = {"kind": ["forward_error", "left_graph"], "parameters": {}, "raises": "RuntimeError"}


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(8, 4)

    def loss():
        predicted = model(x)
        return torch.tensor(np.mean(np.square(predicted.numpy())))  # culprit

    return loss, (), {"wrt": model}
