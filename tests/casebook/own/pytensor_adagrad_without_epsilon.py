"""Adagrad divides by the root of summed squares, which is zero for the embeddings that the batch does not use."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {}, "own_backward": True}


def build():
    rng = np.random.default_rng(0)
    table = pytensor.shared(rng.normal(size=(6, 3)), name="table")

    def train():
        words = pt.lvector("words")
        cost = pt.sum((table[words] - 1.0) ** 2)
        gradient = pytensor.grad(cost, table)
        history = pytensor.shared(np.zeros((6, 3)))
        squares = history + gradient**2
        updates = [(history, squares), (table, table - 0.1 * gradient / pt.sqrt(squares))]  # culprit
        fit = pytensor.function([words], cost, updates=updates, mode="FAST_COMPILE")
        for _ in range(50):
            fit([0, 2, 3])

    return train, (), {"wrt": [table]}
