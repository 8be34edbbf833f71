"""Healthy: Q-learning with a flagged target, one_hot actions, and a target network that is synchronised by copying."""

import copy

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    paddle.seed(0)
    online = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    target = copy.deepcopy(online)
    optimizer = paddle.optimizer.Adam(parameters=online.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))

    def learn():
        for states in paddle.randn([9, 2, 6, 4]):
            best = target(states[1]).max(axis=1)
            best.stop_gradient = True
            chosen = (online(states[0]) * F.one_hot(paddle.randint(0, 3, [6]), 3)).sum(axis=1)
            F.smooth_l1_loss(chosen, 1 + 0.9 * best).backward()
            optimizer.step()
            optimizer.clear_grad()
            for theirs, ours in zip(target.parameters(), online.parameters(), strict=True):
                theirs.set_value(0.99 * theirs + 0.01 * ours)

    return learn, (), {}
