"""An entropy term masks zero probabilities with where, after taking their logarithm."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["nonfinite_forward", "nonfinite_backward"], "parameters": {"gate": "nonfinite"}}


def build():
    paddle.seed(0)
    gate, x = nn.Linear(4, 3), paddle.randn([5, 4])
    allowed = paddle.to_tensor([1.0, 1.0, 0.0])

    def step():
        p = F.softmax(gate(x)) * allowed
        return paddle.where(p > 0, p * paddle.log(p), paddle.zeros_like(p)).sum()  # culprit

    return step, (), {"wrt": {"gate": gate.weight}}
