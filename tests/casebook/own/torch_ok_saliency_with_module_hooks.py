"""Healthy: a class activation map, with backward hooks, retained gradients and an in-place ReLU."""

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(True), nn.Conv2d(3, 3, 3), nn.Flatten(), nn.Linear(12, 2)).eval()
    kept = {}
    model[2].register_full_backward_hook(lambda module, left, arrived: kept.update(slope=arrived[0]))
    model[2].register_forward_hook(lambda module, inputs, output: kept.update(maps=output))

    def explain(image):
        scores = model(image)
        kept["maps"].retain_grad()
        scores[0, scores.argmax()].backward()
        return (kept["slope"].mean((2, 3), keepdim=True) * kept["maps"]).sum(1).relu().detach()

    return explain, (torch.randn(1, 1, 6, 6),), {"wrt": model}
