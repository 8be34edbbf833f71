"""A helper copied from the evaluation script kept its no_grad decorator."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["stop_gradient"], "parameters": {"encoder": "none", "head": "flowing"}}


@paddle.no_grad()  # culprit
def embed(encoder, tokens):
    return encoder(tokens).mean(axis=1)


def build():
    paddle.seed(0)
    encoder, head, tokens = nn.Embedding(10, 4), nn.Linear(4, 2), paddle.randint(0, 10, [3, 5])

    def step():
        return F.cross_entropy(head(embed(encoder, tokens)), paddle.to_tensor([0, 1, 1]))

    return step, (), {"wrt": {"encoder": encoder.weight, "head": head.weight}}
