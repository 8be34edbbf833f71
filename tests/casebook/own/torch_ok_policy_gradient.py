"""Healthy: REINFORCE, with actions that go through Python and a detached baseline."""

import numpy as np
import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing", "1.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    heads = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 1)])
    optimizer = torch.optim.Adam(heads.parameters())

    def episode():
        state, terms = np.array([0.1, -0.2, 0.3]), []
        for _ in range(5):
            seen = torch.from_numpy(state).float()
            policy, value = torch.distributions.Categorical(logits=heads[0](seen)), heads[1](seen)[0]
            action = policy.sample()
            state = np.roll(state, 1) + 0.1 * action.item()
            reward = float(state.sum())
            terms.append(-policy.log_prob(action) * (reward - value.item()) + (value - reward) ** 2)
        optimizer.zero_grad()
        torch.stack(terms).sum().backward()
        optimizer.step()

    return episode, (), {"wrt": heads}
