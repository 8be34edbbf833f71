"""Rewrites make a hand-written logsumexp finite, but not its gradient."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_forward", "nonfinite_backward"], "parameters": {"u": "nonfinite", "shift": "flowing"}}


def build():
    u, shift = pt.dvector("u"), pt.dscalar("shift")
    scores = np.array([[900.0, -400.0], [1.0, 0.5]]) @ u
    evidence = pt.log(pt.sum(pt.exp(scores)))  # culprit
    return evidence + shift**2, (), {"wrt": [u, shift], "inputs": {u: np.array([1.2, 0.3]), shift: 0.5}}
