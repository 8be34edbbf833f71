"""A binary classifier has one output and softmax cross-entropy, so its loss is always 0."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["zero_gradient"], "parameters": {"out": "zero"}}


def build():
    paddle.seed(0)
    out, x = nn.Linear(4, 1), paddle.randn([6, 4])

    def step():
        return F.cross_entropy(out(x), paddle.zeros([6], "int64"))  # culprit

    return step, (), {"wrt": {"out": out.weight}}
