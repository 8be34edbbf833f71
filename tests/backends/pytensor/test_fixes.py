"""Each piece of advice, in PyTensor's spelling, is applied to the graph that earned it. PyTensor says if it worked."""

import re
import textwrap

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import disconnected_grad, undefined_grad, zero_grad
from support.cases import alarms

import gradviz

# The faulty code, and the fixed one. In that, `word` stands for the first snippet of the fix that holds the word.
FIXES = {
    "zero_grad": ("zero_grad(x)", "x", "Remove the `zero_grad`"),
    "disconnected_grad": ("disconnected_grad(x)", "x", "Remove the `disconnected_grad`"),
    "undefined_grad": ("x + undefined_grad(x)", "x + disconnected_grad(x)", "write `disconnected_grad`"),
    "truncation": ("loop(x, truncate_gradient=2)", "loop(x)", "leave it out"),
    "rule behind zero_grad": ("x + zero_grad(op(x))", "x + disconnected_grad(op(x))", "`disconnected_grad` for"),
    "no rule, stopped": ("x + op(x)", "x + `disconnected_grad`", ""),
    "no rule, given": ("op(x)", "with_gradient(x)", "give it a rule"),
    "no rule for one input": ("pt.iv(x, x + 2)", "pt.iv(`disconnected_grad`, x + 2)", ""),
    "draw, stopped": ("x + draw", "x + `disconnected_grad`", ""),
    "draw, transformed": ("draw", "`noise`", ""),
    "hidden branch": (
        "pytensor.ifelse(x[0] > 0, x, pt.sqrt(x))",
        "pytensor.ifelse(x[0] > 0, x, pt.sqrt(`switch`))",
        "",
    ),
    "singular": ("pt.linalg.inv(m)", "pt.linalg.inv(`eye`) / 1e3", ""),
    "not definite": (
        "pt.linalg.cholesky(pt.diag(x))",
        "(lambda a: (lambda m: pt.linalg.cholesky(`eye`))(`a.T`))(pt.diag(x))",
        "",
    ),
}


def loop(first, **options):
    return pytensor.scan(pt.sin, outputs_info=first, n_steps=5, return_updates=False, **options)[-1]


def cost_of(code, x, block=""):
    names = {"np": np, "pt": pt, "pytensor": pytensor, "loop": loop, "x": x, "mean": x, "scale": 0.1, "mask": x > 0}
    names |= {stop.__name__: stop for stop in (zero_grad, disconnected_grad, undefined_grad)}
    names |= {"op": pytensor.wrap_py([pt.dvector], [pt.dvector])(np.cbrt), "m": pt.outer(x, x), "n": 3}
    names["draw"] = pt.random.shared_rng(seed=0).normal(x)[1]
    names["noise"] = pt.random.shared_rng(seed=1).normal(size=3)[1]
    exec(block, names)
    return pt.sum((eval(code, names) - 0.25) ** 2)


def works(cost, x):
    try:
        value, gradient = pytensor.function([], [cost, pytensor.grad(cost, x)])()
    except Exception:
        return False
    return bool(np.isfinite(value)) and 1e-8 < np.linalg.norm(gradient) < 1e8


@pytest.mark.parametrize("name", FIXES)
def test_a_fix_works(name):
    faulty, fixed, says = FIXES[name]
    x = pytensor.shared(np.array([0.5, 1.7, -0.8]), name="x")
    assert not works(cost_of(faulty, x), x)
    fix = alarms(gradviz.check(cost_of(faulty, x), wrt=x))[0].fix
    assert says in fix
    prose, _, block = fix.partition("\n\n")
    snippets = [re.sub(r"^\w+ = ", "", each) for each in re.findall("`(.*?)`", prose)]
    code = re.sub("`(.*?)`", lambda word: f"({next(each for each in snippets if word[1] in each)})", fixed)
    cost = cost_of(code, x, textwrap.dedent(block))
    assert works(cost, x), code
    assert gradviz.check(cost, wrt=x).ok
