"""`consider_constant` was meant for the bootstrap target, and lists the hidden layer."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["stop_gradient"], "parameters": {"lower": "none", "upper": "flowing"}, "raises": "DisconnectedInputError", "own_backward": True}


def build():
    rng = np.random.default_rng(0)
    lower, upper = pytensor.shared(rng.normal(size=(3, 4)), name="lower"), pytensor.shared(rng.normal(size=4), name="upper")
    states = rng.normal(size=(5, 3))

    def step():
        hidden = pt.tanh(pt.dot(states, lower))  # culprit
        cost = pt.mean((pt.dot(hidden, upper) - 1.0) ** 2)
        return pytensor.grad(cost, [lower, upper], consider_constant=[hidden])  # culprit

    return step, (), {"wrt": [lower, upper]}
