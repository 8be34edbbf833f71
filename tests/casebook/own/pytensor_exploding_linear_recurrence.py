"""A state-space model's transition matrix starts with a spectral radius far above one."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["exploding"], "parameters": {"transition": "flowing", "start": "flowing"}}


def build():
    rng = np.random.default_rng(0)
    transition, start = pytensor.shared(rng.normal(size=(4, 4)), name="transition"), pytensor.shared(np.ones(4), name="start")
    observed = pt.matrix("observed")

    def advance(state):
        return pt.dot(transition, state)  # culprit

    states = pytensor.scan(advance, outputs_info=start, n_steps=observed.shape[0], return_updates=False)
    return pt.mean(abs(states - observed)), (), {"wrt": [transition, start], "inputs": {observed: rng.normal(size=(40, 4))}}
