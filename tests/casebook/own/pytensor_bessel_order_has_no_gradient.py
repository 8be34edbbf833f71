"""A von Mises-Fisher density learns its dimension, and the Bessel function has no derivative in its order."""

import pytensor.tensor as pt

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "raises": "NullTypeGradError"}


def build():
    order, kappa = pt.dscalar("order"), pt.dscalar("kappa")
    alignment = kappa * 0.6 + order * pt.log(kappa)
    normaliser = pt.log(pt.iv(order, kappa))  # culprit
    return normaliser - alignment, (), {"wrt": [order, kappa], "inputs": {order: 1.5, kappa: 2.0}}
