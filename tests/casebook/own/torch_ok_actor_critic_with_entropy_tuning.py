"""Healthy: soft actor-critic with three optimizers, a target network and a learned temperature."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"actor": "flowing", "critic": "flowing", "log_alpha": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    actor, critic = nn.Linear(3, 2), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    target, log_alpha = copy.deepcopy(critic), torch.zeros(1, requires_grad=True)
    optimizers = [torch.optim.Adam(p) for p in (critic.parameters(), actor.parameters(), [log_alpha])]

    def act(state):
        mean, log_spread = actor(state).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_spread.clamp(-5, 2).exp())
        raw = normal.rsample()
        return raw.tanh(), normal.log_prob(raw) - torch.log(1 - raw.tanh() ** 2 + 1e-6)

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def step(state, action, reward, after):
        alpha = log_alpha.exp().item()
        with torch.no_grad():
            next_action, log_p = act(after)
            goal = reward + 0.99 * (target(torch.cat([after, next_action], 1)) - alpha * log_p)
        descend(optimizers[0], F.mse_loss(critic(torch.cat([state, action], 1)), goal))
        chosen, log_p = act(state)
        descend(optimizers[1], (alpha * log_p - critic(torch.cat([state, chosen], 1))).mean())
        descend(optimizers[2], -(log_alpha * (log_p - 1).detach()).mean())
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.data.copy_(0.995 * slow.data + 0.005 * fast.data)

    batch = (torch.randn(8, 3), torch.rand(8, 1), torch.randn(8, 1), torch.randn(8, 3))
    return step, batch, {"wrt": {"actor": actor.weight, "critic": critic[0].weight, "log_alpha": log_alpha}}
