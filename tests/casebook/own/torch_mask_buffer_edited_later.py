"""One mask is updated in place while a pointer network decodes."""

import torch
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError"}


def build():
    torch.manual_seed(0)
    score, x = nn.Linear(4, 5), torch.randn(3, 4)

    def loss():
        visited, total = torch.zeros(3, 5, dtype=torch.bool), 0
        for _ in range(3):
            log_p = score(x).masked_fill(visited, -1e9).log_softmax(-1)
            pick = log_p.argmax(-1, keepdim=True)
            total = total - log_p.gather(1, pick).mean()
            visited.scatter_(1, pick, True)  # culprit
        return total

    return loss, (), {"wrt": score}
