"""A hand-written op returns its derivative without multiplying by the gradient that arrives."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["wrong_gradient"], "parameters": {"theta": "flowing"}}


class LogCosh(pytensor.graph.Op):
    itypes, otypes = [pt.dvector], [pt.dvector]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.log(np.cosh(inputs[0]))

    def pullback(self, inputs, outputs, cotangents):
        return [pt.tanh(inputs[0])]  # culprit


def build():
    theta = pt.dvector("theta")
    losses = LogCosh()(theta - np.array([1.0, -2.0, 0.5]))  # culprit
    return pt.mean(losses * np.array([0.2, 1.0, 3.0])), (), {"wrt": [theta], "inputs": {theta: np.zeros(3)}, "verify": True}
