"""A stack of thirty sigmoid layers, applied by a scan, leaves the embedding below it almost nothing."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["vanishing"], "parameters": {"embedding": "flowing", "head": "flowing"}}


def build():
    rng = np.random.default_rng(0)
    embedding, head = pytensor.shared(rng.normal(size=(3, 6)), name="embedding"), pytensor.shared(rng.normal(size=6), name="head")
    stack, x = pt.constant(0.4 * rng.normal(size=(30, 6, 6))), pt.matrix("x")

    def layer(w, h):
        return pt.sigmoid(pt.dot(h, w))  # culprit

    top = pytensor.scan(layer, sequences=stack, outputs_info=pt.dot(x, embedding), return_updates=False)[-1]
    return pt.mean((top @ head - 1) ** 2), (), {"wrt": [embedding, head], "inputs": {x: rng.normal(size=(4, 3))}}
