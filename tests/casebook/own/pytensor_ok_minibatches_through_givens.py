"""Healthy: the tutorial's training loop, with the data in shared variables, dropout and momentum."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"w1": "flowing", "b1": "flowing", "w2": "flowing"}, "own_backward": True}


def build():
    rng = np.random.default_rng(0)
    shapes = {"w1": (4, 6), "b1": (6,), "w2": (6, 3)}
    params = [pytensor.shared(0.5 * rng.normal(size=shape), name=name) for name, shape in shapes.items()]
    data, labels = pytensor.shared(rng.normal(size=(40, 4))), pytensor.shared(rng.integers(3, size=40).astype(float))

    def train():
        w1, b1, w2 = params
        index, x, y = pt.lscalar(), pt.matrix("x"), pt.ivector("y")
        generator = pt.random.shared_rng(seed=1)
        hidden = pt.maximum(pt.dot(x, w1) + b1, 0)
        following, mask = generator.bernoulli(0.8, size=hidden.shape)
        p = pt.special.softmax(pt.dot(hidden * mask / 0.8, w2), axis=1)
        cost = -pt.mean(pt.log(p)[pt.arange(y.shape[0]), y])
        updates = [(generator, following)]
        for param, gradient in zip(params, pytensor.grad(cost, params), strict=True):
            velocity = pytensor.shared(param.get_value() * 0.0)
            updates += [(velocity, 0.9 * velocity - 0.1 * gradient), (param, param + velocity)]
        givens = {x: data[index * 8 : (index + 1) * 8], y: labels[index * 8 : (index + 1) * 8].astype("int32")}
        fit = pytensor.function([index], cost, updates=updates, givens=givens, mode="FAST_COMPILE")
        errors = pytensor.function([index], pt.mean(pt.neq(p.argmax(axis=1), y)), givens=givens, mode="FAST_COMPILE")
        for _ in range(10):
            for batch in range(4):
                fit(batch)
            errors(4)

    return train, (), {"wrt": params}
