"""A policy draws its action with sample(), and is trained on the critic's value of that action."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["stop_gradient", "non_differentiable"], "parameters": {"policy": "none", "critic": "flowing"}}


def build():
    paddle.seed(0)
    policy, critic, states = nn.Linear(4, 2), nn.Linear(2, 1), paddle.randn([5, 4])

    def step():
        chances = F.sigmoid(policy(states))
        action = paddle.distribution.Bernoulli(chances).sample()  # culprit
        return -critic(action).mean()

    return step, (), {"wrt": {"policy": policy.weight, "critic": critic.weight}}
