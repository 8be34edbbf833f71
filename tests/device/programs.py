"""Small training programs on the test device, and ways to compare their state bit by bit."""

import torch
from support.device import DEVICE
from torch import nn


def network(width=8, depth=2, *middle):
    torch.manual_seed(0)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers, *middle, nn.Linear(width, 1)).to(DEVICE)


def stepper(model, *optimizers):
    def step(x):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    return step


def bits(model, *optimizers):
    """The weights, buffers, gradients and optimizer state, each with its device."""
    slots = [tensor for optimizer in optimizers for state in optimizer.state.values() for tensor in state.values()]
    tensors = [*model.state_dict().values(), *(parameter.grad for parameter in model.parameters()), *slots]
    return [None if each is None else (each.device.type, each.cpu().numpy().tobytes()) for each in tensors]
