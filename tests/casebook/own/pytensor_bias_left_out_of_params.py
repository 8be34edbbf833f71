"""The output layer's list of parameters forgets its bias."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["not_optimized"], "parameters": {"hidden_w": "flowing", "out_b": "flowing"}, "own_backward": True}


class Dense:
    def __init__(self, rng, name, n_in, n_out):
        self.w = pytensor.shared(rng.normal(size=(n_in, n_out)), name=f"{name}_w")
        self.b = pytensor.shared(np.zeros(n_out), name=f"{name}_b")

    def __call__(self, x):
        return pt.dot(x, self.w) + self.b  # culprit


def build():
    rng = np.random.default_rng(0)
    hidden, out = Dense(rng, "hidden", 3, 4), Dense(rng, "out", 4, 1)

    def train():
        x, y = pt.matrix("x"), pt.matrix("y")
        cost = pt.mean((out(pt.tanh(hidden(x))) - y) ** 2)
        params = [hidden.w, hidden.b, out.w]  # culprit
        updates = [(p, p - 0.1 * pytensor.grad(cost, p)) for p in params]
        fit = pytensor.function([x, y], cost, updates=updates, mode="FAST_COMPILE")
        for _ in range(100):
            fit(rng.normal(size=(5, 3)), 10 + rng.normal(size=(5, 1)))

    return train, (), {"wrt": [hidden.w, hidden.b, out.w, out.b]}
