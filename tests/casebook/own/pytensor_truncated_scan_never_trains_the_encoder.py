"""A decoder's scan truncates its gradient, so the encoder that makes its first state gets zeros."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["stop_gradient", "zero_gradient"], "parameters": {"encoder": "zero", "recurrent": "flowing"}}


def build():
    rng = np.random.default_rng(0)
    encoder, recurrent = (pytensor.shared(0.6 * rng.normal(size=(3, 3)), name=name) for name in ("encoder", "recurrent"))
    source, target = pt.vector("source"), pt.matrix("target")
    first = pt.tanh(pt.dot(source, encoder))

    def decode(token, state):
        return pt.tanh(token + pt.dot(state, recurrent))

    states = pytensor.scan(decode, sequences=target, outputs_info=first, truncate_gradient=3, return_updates=False)  # culprit
    cost = pt.mean((states[:-1] - target[1:]) ** 2)
    return cost, (), {"wrt": [encoder, recurrent], "inputs": {source: rng.normal(size=3), target: rng.normal(size=(8, 3))}}
