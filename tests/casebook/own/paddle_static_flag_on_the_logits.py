"""A static program stops a value for its accuracy, and the loss shares that value."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["stop_gradient"], "parameters": {"hidden": "none", "out": "flowing"}}
main, startup = paddle.static.Program(), paddle.static.Program()


def build():
    paddle.enable_static()
    with paddle.static.program_guard(main, startup):
        x, y = paddle.static.data("x", [None, 4]), paddle.static.data("y", [None, 1])
        hidden, out = nn.Linear(4, 6), nn.Linear(6, 1)
        features = paddle.tanh(hidden(x))
        features.stop_gradient = True  # culprit
        loss = F.square_error_cost(out(features), y).mean()
    paddle.static.Executor().run(startup)
    batch = np.random.default_rng(0).random((5, 5), dtype="float32")
    wrt = {"hidden": hidden.weight, "out": out.weight}
    return loss, (), {"inputs": {"x": batch[:, :4], "y": batch[:, 4:]}, "wrt": wrt}
