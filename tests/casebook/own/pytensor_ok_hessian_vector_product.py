"""Healthy: a Jacobian-vector product of a gradient, through a scan, with a sorted baseline behind a stop."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"theta": "flowing"}, "own_backward": True}


def build():
    theta = pytensor.shared(np.array([0.3, -0.6, 0.9]), name="theta")

    def product():
        states = pytensor.scan(lambda h: pt.tanh(h * theta + 0.2), outputs_info=pt.ones(3), n_steps=3, mode="FAST_COMPILE", return_updates=False)
        cost = pt.sum((states[-1] - pytensor.gradient.disconnected_grad(pt.sort(theta))) ** 2)
        gradient = pytensor.grad(cost, theta)
        return pytensor.pushforward(gradient, theta, pt.ones(3)).eval(mode="FAST_COMPILE")

    return product, (), {"wrt": [theta]}
