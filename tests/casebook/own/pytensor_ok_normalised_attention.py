"""Healthy: a bias before a batch normalisation, and causal attention under a mask of minus infinity."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"w": "flowing", "b": ["flowing", "zero"], "keys": "flowing"}}


def build():
    rng = np.random.default_rng(0)
    w, b, keys = (pytensor.shared(rng.normal(size=shape), name=name) for name, shape in {"w": (3, 4), "b": (4,), "keys": (4, 4)}.items())
    x = pt.matrix("x")
    h = x @ w + b
    h = (h - h.mean(axis=0)) / pt.sqrt(h.var(axis=0) + 1e-5)
    scores = pt.switch(np.tri(5, dtype=bool), h @ keys @ h.T / 2, -np.inf)
    shifted = pt.exp(scores - scores.max(axis=1, keepdims=True))
    mixed = shifted / shifted.sum(axis=1, keepdims=True) @ h
    return pt.mean((mixed - 0.2) ** 2), (), {"wrt": [w, b, keys], "inputs": {x: rng.normal(size=(5, 3))}}
