"""The critic is updated before the actor's loss, which went through it, is differentiated."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    actor, critic = nn.Linear(3, 2), nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
    actor_optimizer, critic_optimizer = torch.optim.Adam(actor.parameters()), torch.optim.Adam(critic.parameters())

    def step(state, action, reward):
        critic_loss = F.mse_loss(critic(torch.cat([state, action], 1)), reward)
        actor_loss = -critic(torch.cat([state, actor(state)], 1)).mean()
        critic_optimizer.zero_grad()
        critic_loss.backward()
        critic_optimizer.step()  # culprit
        actor_optimizer.zero_grad()
        actor_loss.backward()
        actor_optimizer.step()

    return step, (torch.randn(6, 3), torch.randn(6, 2), torch.randn(6, 1)), {"wrt": [actor, critic]}
