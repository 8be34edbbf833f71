"""A two-headed network stops its features for the probe head, and the line also cuts the main head."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["stop_gradient"], "parameters": {"trunk": "none", "main": "flowing", "probe": "flowing"}}


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.trunk, self.main, self.probe = nn.Linear(5, 8), nn.Linear(8, 3), nn.Linear(8, 2)

    def forward(self, x):
        features = F.gelu(self.trunk(x))
        for_probe = features
        for_probe.stop_gradient = True  # culprit
        return self.main(features), self.probe(for_probe)


def build():
    paddle.seed(0)
    net, x = Net(), paddle.randn([6, 5])

    def step():
        logits, side = net(x)
        return F.cross_entropy(logits, paddle.arange(6) % 3) + side.square().mean()

    return step, (), {"wrt": {name: getattr(net, name).weight for name in ("trunk", "main", "probe")}}
