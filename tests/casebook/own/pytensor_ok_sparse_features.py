"""Healthy: sparse bag-of-words features, and an `ifelse` that falls back on a default weight."""

import numpy as np
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import scipy.sparse

EXPECT = {"kind": [], "parameters": {"w": "flowing", "b": "flowing"}}


def build():
    rng = np.random.default_rng(0)
    w, b = pytensor.shared(rng.normal(size=(6, 2)), name="w"), pytensor.shared(np.ones(2), name="b")
    counts, group, table = pytensor.sparse.csr_matrix("counts"), pt.lscalar("group"), pt.dvector("table")
    weight = pytensor.ifelse(group < table.shape[0], table[group % 3], pt.ones(()))
    cost = weight * pt.mean(pt.softplus(pytensor.sparse.structured_dot(counts, w) + b))
    inputs = {counts: scipy.sparse.random(5, 6, 0.5, "csr", random_state=0), group: 7, table: np.ones(3)}
    return cost, (), {"wrt": [w, b], "inputs": inputs}
