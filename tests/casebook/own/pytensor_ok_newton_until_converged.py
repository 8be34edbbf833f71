"""Healthy: a scan with `until` solves for a root, and an AR(2) scan with two taps is driven by random noise."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.scan.utils import until

EXPECT = {"kind": [], "parameters": {"area": "flowing", "rho": "flowing", "past": "flowing"}}


def build():
    area, rho, past = pt.dscalar("area"), pt.dvector("rho"), pt.dvector("past")

    def newton(x, area):
        better = 0.5 * (x + area / x)
        return better, until(abs(better - x) < 1e-9)

    root = pytensor.scan(newton, outputs_info=pt.ones(()), non_sequences=area, n_steps=50, return_updates=False)[-1]

    def autoregress(noise, older, newer):
        return rho[0] * newer + rho[1] * older + 0.1 * root * noise

    _, draws = pt.random.shared_rng(seed=0).normal(size=6)
    series = pytensor.scan(autoregress, draws, {"initial": past, "taps": [-2, -1]}, return_updates=False)
    inputs = {area: 7.0, rho: np.array([0.5, 0.3]), past: np.array([0.4, -0.2])}
    return pt.mean((series - 0.5) ** 2) + root, (), {"wrt": [area, rho, past], "inputs": inputs}
