"""Healthy: the LSTM tutorial's optimizer, where one function stores the gradients and another applies them."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"w": "flowing", "b": "flowing"}, "own_backward": True}


def build():
    rng = np.random.default_rng(0)
    params = [pytensor.shared(rng.normal(size=(3, 2)), name="w"), pytensor.shared(np.zeros(2), name="b")]

    def train():
        x, rate = pt.matrix("x"), pt.scalar("rate")
        cost = pt.mean((pt.tanh(x @ params[0] + params[1]) - 0.5) ** 2)
        buffers = [pytensor.shared(p.get_value() * 0.0) for p in params]
        store = pytensor.function([x], cost, updates=list(zip(buffers, pytensor.grad(cost, params), strict=True)), mode="FAST_COMPILE")
        apply = pytensor.function([rate], [], updates=[(p, p - rate * g) for p, g in zip(params, buffers, strict=True)], mode="FAST_COMPILE")
        for _ in range(100):
            store(rng.normal(size=(4, 3)))
            apply(0.1)

    return train, (), {"wrt": params}
