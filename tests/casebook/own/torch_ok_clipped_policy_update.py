"""Healthy: PPO's clipped objective, with old log-probabilities, masked actions and a clipped value loss."""

import math

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"policy": "flowing", "value": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    policy, value = nn.Linear(4, 3), nn.Linear(4, 1)
    optimizer, allowed = torch.optim.Adam([*policy.parameters(), *value.parameters()]), torch.tensor([True, True, False])

    def choices(states):
        return torch.distributions.Categorical(logits=policy(states).masked_fill(~allowed, -math.inf))

    def update(states, returns):
        with torch.no_grad():
            actions = choices(states).sample()
            old, baseline = choices(states).log_prob(actions), value(states).squeeze(1)
        advantage = (returns - baseline).numpy()
        advantage = torch.as_tensor((advantage - advantage.mean()) / (advantage.std() + 1e-8))
        for _ in range(4):
            now, estimate = choices(states), value(states).squeeze(1)
            ratio = (now.log_prob(actions) - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            clipped = baseline + (estimate - baseline).clamp(-0.2, 0.2)
            error = torch.max((estimate - returns) ** 2, (clipped - returns) ** 2).mean()
            optimizer.zero_grad()
            (0.5 * error - gain - 0.01 * now.entropy().mean()).backward()
            optimizer.step()

    return update, (torch.randn(16, 4), torch.randn(16)), {"wrt": {"policy": policy.weight, "value": value.weight}}
