"""Healthy: only the image is trained, through a network in evaluation mode that nobody froze."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"image": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(64, 5)).eval()
    image, style = torch.rand(1, 3, 8, 8).requires_grad_(), torch.rand(1, 3, 8, 8)
    optimizer, features = torch.optim.Adam([image], 0.05), []
    net[2].register_forward_hook(lambda module, inputs, output: features.append(output.flatten(2)))

    def train():
        for _ in range(30):
            net(style), net(image)
            goal, ours = (f @ f.mT for f in features[-2:])
            optimizer.zero_grad()
            F.mse_loss(ours, goal.detach()).backward()
            optimizer.step()
            image.data.clamp_(0, 1)

    return train, (), {"wrt": {"image": image}}
