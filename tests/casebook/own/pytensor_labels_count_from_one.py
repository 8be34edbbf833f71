"""The labels run from 1 to 3, and index three classes."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["forward_error"], "parameters": {}, "raises": "IndexError"}


def build():
    rng = np.random.default_rng(0)
    w = pytensor.shared(rng.normal(size=(4, 3)), name="w")
    x, y = pt.matrix("x"), pt.lvector("y")
    log_p = pt.log(pt.special.softmax(x @ w, axis=1))
    picked = log_p[pt.arange(y.shape[0]), y]  # culprit
    return -picked.mean(), (), {"wrt": [w], "inputs": {x: rng.normal(size=(4, 4)), y: np.array([1, 3, 2, 1])}}
