"""Healthy: a recommender with sparse embedding gradients, a recomputed tower and a hook that clips."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": [], "parameters": {"items": "flowing", "tower": "flowing"}, "own_backward": True}


def build():
    paddle.seed(0)
    items, tower = nn.Embedding(50, 4, sparse=True), nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))
    optimizer = paddle.optimizer.Adam(parameters=items.parameters() + tower.parameters(), lazy_mode=True)

    def train():
        for ids in paddle.randint(0, 50, [7, 6]):
            rows = items(ids) * 3
            rows.register_hook(lambda gradient: gradient.clip(-1, 1))
            scores = paddle.distributed.fleet.utils.recompute(tower, rows)
            F.binary_cross_entropy_with_logits(scores, paddle.ones([6, 1])).backward()
            optimizer.step()
            optimizer.clear_grad()

    return train, (), {"wrt": {"items": items.weight, "tower": tower[0].weight}}
