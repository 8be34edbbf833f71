"""Healthy: an LSTM over padded sequences in float32, with a first state that is not learned."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"table": "flowing", "u": "flowing", "out": "flowing"}}


def build():
    rng = np.random.default_rng(0)
    shapes = {"table": (7, 12), "u": (3, 12), "out": (3,)}
    table, u, out = (pytensor.shared(0.4 * rng.normal(size=shape).astype("float32"), name=name) for name, shape in shapes.items())
    words, mask = pt.lmatrix("words"), pt.fmatrix("mask")

    def step(x, m, h, c):
        i, f, o, g = ((x + pt.dot(h, u))[:, 3 * k : 3 * k + 3] for k in range(4))
        c_next = pt.sigmoid(f) * c + pt.sigmoid(i) * pt.tanh(g)
        h_next = pt.sigmoid(o) * pt.tanh(c_next)
        return m[:, None] * h_next + (1 - m[:, None]) * h, m[:, None] * c_next + (1 - m[:, None]) * c

    first = pt.zeros((words.shape[1], 3), "float32")
    h, _ = pytensor.scan(step, [table[words], mask], [first, first], return_updates=False)
    inputs = {words: rng.integers(7, size=(25, 2)), mask: (np.arange(25)[:, None] < [20, 9]).astype("float32")}
    return pt.softplus(-h[-1] @ out).mean(), (), {"wrt": [table, u, out], "inputs": inputs}
