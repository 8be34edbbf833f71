"""The coal-mining model with a continuous switchpoint, which only enters a comparison."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": ["non_differentiable"], "parameters": {"switchpoint": ["zero", "none"], "early": "flowing", "late": "flowing"}}


def build():
    switchpoint, early, late = pt.dscalar("switchpoint"), pt.dscalar("early"), pt.dscalar("late")
    years, counts = np.arange(1851, 1861), np.array([4, 5, 4, 3, 4, 1, 0, 1, 2, 0])
    is_early = switchpoint >= years  # culprit
    rate = pt.switch(is_early, pt.exp(early), pt.exp(late))
    logp = pt.sum(counts * pt.log(rate) - rate)
    return -logp, (), {"wrt": [switchpoint, early, late], "inputs": {switchpoint: 1854.5, early: 1.0, late: 0.2}}
