"""The advice for the common faults, applied to the program that earned it. The plain framework says whether it worked.

A program has one parameter, `x`, and computes `y`, from which a loss is made. `$` in its lines is filled with the
faulty code, and then with each mended one. There, `pattern` stands for the first snippet of the advice that matches it.
"""

import re
from dataclasses import dataclass

import numpy as np
import pytest
from contract.programs import Program
from support.cases import alarms

ORDINARY_NORMS = (1e-6, 1e6)
MIXED, WITH_ZERO, HUGE = [0.6, 1.7, -0.8, 0.3], [0.0, 1.7, 0.8, 0.3], [100.0, 101.0, 99.0, 100.5]


@dataclass
class Fix:
    faulty: str
    mended: list[str]  # one for each alternative that the advice offers
    lines: tuple[str, ...] = ("y = $",)
    x: object = tuple(MIXED)  # a row, or the whole matrix
    data: object = 1.0  # a constant that the lines can read


FIXES = {
    "stop": lambda w: Fix(w.stop("x"), ["x"]),
    "argmax": lambda w: Fix(
        "hard",
        ["`softmax`", "`hard - soft`"],
        (f"scores, soft, hard = x, {w.softmax('x')}, {w.one_hot_argmax('x')}", "y = $"),
    ),
    "threshold": lambda w: Fix(
        w.as_float("x > threshold"), ["`sigmoid`"], ("threshold, sharpness = 0.5, 4.0", "y = $")
    ),
    "exact match": lambda w: Fix(
        "hits", ["`target`"], ("target = data", f"hits = {w.as_float(w.equal('x', 'target'))}", "y = $")
    ),
    "integers": lambda w: Fix(w.through_integers("x"), ["x", "`round`"]),
    "log of a negative": lambda w: Fix(w.log("x"), ["`log`"]),
    "log of an expression": lambda w: Fix(
        w.log("1 + pixels[:, :]"), ["`log`"], ("pixels = 2 * x", "x = None", "y = $")
    ),
    "log of a softmax": lambda w: Fix(w.log(w.softmax("logits")), ["`log_softmax`"], ("logits = 90 * x", "y = $")),
    "root of a negative": lambda w: Fix(w.sqrt("x"), ["`sqrt`"]),
    "root of zero": lambda w: Fix(w.sqrt("x"), ["`sqrt`"], ("x = x * x", "y = $"), WITH_ZERO),
    "power of a negative": lambda w: Fix("x**p", [r"`\*\* p`"], ("p = 1.5", "y = $")),
    "division by zero": lambda w: Fix(
        "a / b", ["`where|switch|divide_no_nan`"], ("a, b = x, data", "y = $"), data=WITH_ZERO
    ),
    "arc beyond one": lambda w: Fix("x", ["`clip|clamp`"], (f"y = {w.acos('$')}",)),
    "overflow": lambda w: Fix(f"{w.exp('x')} / {w.mean(w.exp('x'))}", ["`softmax`"], x=HUGE),
    "overflow, capped": lambda w: Fix(
        "x", ["`minimum|clamp|clip`"], (f"y = {w.log('1 + ' + w.exp('$'))}",), [100, 1] * 2
    ),
    "hidden branch": lambda w: Fix(
        "safe = x", ["`safe`"], ("mask = x > 0", "$", f"y = {w.where('mask', 'safe * ' + w.log('safe'), 'data')}")
    ),
    "bad data": lambda w: Fix("x", ["`is_?finite`"], ("weight, x = x, data", "y = weight * $"), data=[1, np.nan, 2, 1]),
    "dead relu": lambda w: Fix(w.relu("x"), ["`leaky_relu|maximum`"], x=[-0.6, -1.7, -0.8, -0.3]),
    "softmax of one": lambda w: Fix(w.softmax("x"), ["`sigmoid`"], ("x = x[:, :1]", "y = $")),
    "singular": lambda w: Fix("m", ["`eye`"], ("m, n = x, 4", f"y = {w.log_determinant('$')}"), np.diag(WITH_ZERO)),
}


def program_of(dialect, w, fix, code):
    body = [line.replace("$", code) for line in fix.lines]
    lines = ["x, data = p['a'], x", *body, f"return {w.mean('(y - 0.2) ** 2')}"]
    return Program(dialect, lines, "a", {"a": np.ones((4, 4)) * fix.x, "x": np.ones((4, 4)) * fix.data})


def complaint(program):
    """What is wrong with the program, by the framework alone."""
    try:
        loss, gradient = program.plain_loss(), program.plain_gradients()["a"]
    except Exception as error:
        return f"it raises {error!r}"
    if not np.isfinite(loss):
        return f"the loss is {loss}"
    if gradient is None or not ORDINARY_NORMS[0] < np.linalg.norm(gradient.astype(float)) < ORDINARY_NORMS[1]:
        return f"the gradient is {gradient}"
    return None


def with_snippets(code, advice):
    def snippet(match):
        found = [each for each in re.findall("`(.*?)`", advice) if re.search(match[1], each)]
        assert found, f"no snippet matches {match[1]!r} in: {advice}"
        return found[0]

    return re.sub("`(.*?)`", snippet, code)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the faulty programs
@pytest.mark.parametrize("name", FIXES)
def test_the_advice_works(dialect, framework, w, name):
    if (framework, name) == ("paddle", "log of a softmax"):
        pytest.skip("Paddle's softmax never gives 0")
    if (framework, name) == ("pytensor", "log of an expression"):
        pytest.skip("PyTensor notes an op's line, but not its columns")
    fix = FIXES[name](w)
    faulty = program_of(dialect, w, fix, fix.faulty)
    assert complaint(faulty), "the faulty program works as it is"
    advice = alarms(faulty.check())[0].fix
    for code in fix.mended:
        mended = program_of(dialect, w, fix, with_snippets(code, advice))
        assert complaint(mended) is None, advice
        mended.check().assert_ok()
