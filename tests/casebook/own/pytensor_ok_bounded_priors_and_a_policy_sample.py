"""Healthy: a uniform prior that is a constant inside its bounds, and a score-function term for a sampled action."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"logits": "flowing", "share": "flowing"}}


def build():
    logits, share = pt.dvector("logits"), pt.dscalar("share")
    p = pt.special.softmax(logits, axis=-1)
    _, action = pt.random.shared_rng(seed=0).categorical(p)
    reward = pt.constant(np.array([1.0, 0.2, -0.5]))[action]
    prior = pt.switch((share >= 0) & (share <= 2), -np.log(2.0), -np.inf)
    return -(prior + share * reward * pt.log(p[action])), (), {"wrt": [logits, share], "inputs": {logits: np.array([0.1, 0.4, -0.3]), share: 0.6}}
