"""Healthy: a GAN step that freezes the discriminator by its flags while the generator trains."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": [], "parameters": {"g": "flowing", "d": "flowing"}, "own_backward": True}


def build():
    paddle.seed(0)
    g = nn.Sequential(nn.Linear(2, 6), nn.LeakyReLU(), nn.Linear(6, 3))
    d = nn.Sequential(nn.Linear(3, 6), nn.LeakyReLU(), nn.Linear(6, 1))
    for_g, for_d = (paddle.optimizer.Adam(parameters=net.parameters()) for net in (g, d))

    def train():
        for real in paddle.randn([20, 5, 3]):
            fake = g(paddle.randn([5, 2]))
            for p in d.parameters():
                p.stop_gradient = False
            for_d.clear_grad()
            (F.softplus(d(fake.detach())).mean() + F.softplus(-d(real)).mean()).backward()
            for_d.step()
            for p in d.parameters():
                p.stop_gradient = True
            for_g.clear_grad()
            loss = F.softplus(-d(fake)).mean()
            loss.backward()
            for_g.step()
            print(f"{loss.item():.3f}", float(loss), loss.numpy())

    return train, (), {"wrt": {"g": g[0].weight, "d": d[0].weight}}
