"""A gradient penalty that never changes the critic, because paddle.grad made no graph."""

import paddle
from paddle import nn

EXPECT = {"kind": ["not_recorded"], "parameters": {"hidden": "flowing"}, "own_backward": True}


def build():
    paddle.seed(0)
    critic = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1, bias_attr=False))
    optimizer = paddle.optimizer.RMSProp(0.01, parameters=critic.parameters())
    real, fake = paddle.randn([4, 3]), paddle.randn([4, 3])

    def step():
        mixed = (real + fake) / 2
        mixed.stop_gradient = False
        slope = paddle.grad(critic(mixed).sum(), mixed)[0]  # culprit
        penalty = (slope.norm(axis=1) - 1).square().mean()
        (critic(fake).mean() - critic(real).mean() + 10 * penalty).backward()
        optimizer.step()

    return step, (), {"wrt": {"hidden": critic[0].weight}}
