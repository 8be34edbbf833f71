"""The judge of `verify=True`, on ops that round their float32 operands as accelerators do."""

from collections import Counter

import numpy as np
import pytest

from gradviz.record.verify import Probe, _judge
from gradviz.trace.model import Node
from gradviz.trace.roles import Role
from gradviz.trace.source import NO_STACK

BITS = {"float32": 23, "TF32": 10, "bfloat16": 7}
TRIES = 40


def product_in(bits):
    def rounded(array):
        dropped = 23 - bits
        integers = np.ascontiguousarray(array, np.float32).view(np.uint32) + (1 << dropped >> 1)
        return (integers >> dropped << dropped).view(np.float32)

    return lambda left, right: rounded(left) @ rounded(right)


def matmul(dot, x, w):
    return x, lambda x: dot(x, w), lambda g: dot(g, w.T)


def tiny_matmul(dot, x, w):
    return matmul(dot, x[:1, :2], w[:2, :1])


def exact_forward(dot, x, w):
    return x, lambda x: x @ w, lambda g: dot(g, w.T)


def two_layers(dot, x, w):
    slope = 1 - np.tanh(dot(x, w)) ** 2
    return x, lambda x: dot(np.tanh(dot(x, w)), w), lambda g: dot(dot(g, w.T) * slope, w.T)


def fast_wave(dot, x, w):
    return x, lambda x: np.sin(30 * x), lambda g: 30 * np.cos(30 * x) * g


def verdicts(op, precision, spoil=lambda gradient: gradient):
    def verdict(seed):
        random = np.random.default_rng(1000 + seed)
        x, w = (random.standard_normal(shape, np.float32) for shape in ((16, 32), (32, 32)))
        x, forward, rule = op(product_in(BITS[precision]), x, w / 6)
        probe = Probe({0: x}, lambda inputs: [forward(inputs[0])], lambda weights: {0: spoil(rule(weights[0]))})
        return _judge(Node(seed, "op", "op", Role.LINEAR, (), (), NO_STACK, None, ""), probe, 0)

    return Counter("right" if each is True else "wrong" if each else "undecided" for each in map(verdict, range(TRIES)))


@pytest.mark.parametrize("precision", BITS)
@pytest.mark.parametrize("op", [matmul, tiny_matmul, exact_forward, two_layers])
def test_a_right_derivative_is_confirmed(op, precision):
    found = verdicts(op, precision)
    assert not found["wrong"] and found["undecided"] <= 1


@pytest.mark.parametrize("precision", BITS)
@pytest.mark.parametrize("op", [matmul, tiny_matmul, exact_forward, two_layers])
@pytest.mark.parametrize("spoil", [lambda g: g / 2, np.negative, np.flip], ids=["halved", "negated", "permuted"])
def test_a_wrong_derivative_is_caught(op, precision, spoil):
    assert verdicts(op, precision, spoil)["wrong"] >= 0.9 * TRIES


@pytest.mark.parametrize("op", [matmul, two_layers, fast_wave])
def test_exact_arithmetic_keeps_its_tolerance(op):
    assert verdicts(op, "float32")["right"] == TRIES
    assert verdicts(op, "float32", lambda gradient: gradient * 1.1)["right"] <= 0.1 * TRIES
