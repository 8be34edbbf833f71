"""The latent is drawn from a normal with the encoder's mean, and not reparameterised."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "raises": "NullTypeGradError", "own_backward": True}


def build():
    rng = np.random.default_rng(0)
    encoder, decoder = (pytensor.shared(rng.normal(size=(3, 3)), name=name) for name in ("encoder", "decoder"))

    def step():
        x = pt.matrix("x")
        _, latent = pt.random.shared_rng(seed=0).normal(x @ encoder, 0.1)  # culprit
        cost = pt.mean((latent @ decoder - x) ** 2)
        return pytensor.function([x], pytensor.grad(cost, [encoder, decoder]))(rng.normal(size=(4, 3)))

    return step, (), {"wrt": [encoder, decoder]}
