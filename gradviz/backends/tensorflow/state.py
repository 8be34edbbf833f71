"""Keeping the variables' values and the random streams as they were before the check."""

from __future__ import annotations

import copy
import random
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import devices, internals
from gradviz.backends.tensorflow.log_types import (
    Attrs,
    TfTensor,
    TfVariable,
    attrs_by_name,
    flat_attrs,
)
from gradviz.record.cpython.patches import Patches

_LARGEST_SEED = 2**31 - 1
_SALT = 0x5BD1E995 << 31  # outside the range of the seeds that TensorFlow makes
_PHILOX = 1  # the stateless ops' number for the algorithm that the seeded kernels use
_BLOCKS_PER_ELEMENT = 256  # how far a kernel moves its stream for each number that it draws
STATELESS_OPS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
Moment = dict[int, tuple[TfVariable, TfTensor]]  # by the id of a handle: the variable and its value


def read(variable: TfVariable) -> Any:
    """Read the current value, which shares its memory until the variable is written. None if it has none yet."""
    try:
        value = internals.run_op("ReadVariableOp", 1, [variable.handle], ("dtype", variable.dtype.as_datatype_enum))[0]
    except tf.errors.OpError:
        return None
    # A variable without a value may read as an empty vector.
    return value if internals.shape_of(value) != (0,) or has_value(variable) else None


def has_value(variable: TfVariable) -> bool:
    return bool(internals.view_of(internals.run_op("VarIsInitializedOp", 1, [variable.handle], None)[0]))


def write(variable: TfVariable, value: Any) -> None:
    inputs = [variable.handle, devices.beside(variable.handle, value)]
    internals.run_op("AssignVariableOp", 0, inputs, ("dtype", variable.dtype.as_datatype_enum))


class Variables:
    """Each variable's value from before its first write, in main memory."""

    def __init__(self) -> None:
        self.saved: Moment = {}

    def before_write(self, variable: TfVariable) -> TfTensor | None:
        """Save the variable's value, and return the copy, unless it has been saved before."""
        key = internals.tensor_id(variable.handle)
        if key in self.saved or (value := read(variable)) is None:
            return None
        self.saved[key] = (variable, devices.to_host(value))
        return self.saved[key][1]

    def accept(self, variable: TfVariable) -> None:
        """Let the current value be the one that the variable keeps."""
        self.saved.pop(internals.tensor_id(variable.handle), None)

    def now(self) -> Moment:
        """Read the current values of all variables that were written."""
        return {key: (variable, devices.to_host(read(variable))) for key, (variable, _) in self.saved.items()}

    def go_back_to(self, moment: Moment) -> None:
        for variable, _ in moment.values():
            self.before_write(variable)
        for variable, value in {**self.saved, **moment}.values():
            write(variable, value)

    def restore(self) -> None:
        self.go_back_to({})
        self.saved = {}


class Streams:
    """Gives the checked code private copies of TensorFlow's random streams, so that the user's do not move."""

    def __init__(self, start: Streams | None = None) -> None:
        self._first: tuple[Any, Any] = start._first if start else copy.deepcopy(internals.seed_state())
        self._seed, self._op_seeds = copy.deepcopy(self._first)
        self._offsets: dict[tuple[object, ...], int] = {}

    def install(self, patches: Patches) -> None:
        patches.wrap(*internals.SET_SEED, self._set_seed)
        patches.wrap(*internals.GET_SEED, lambda original: self._seed)
        patches.wrap(*internals.NEXT_OP_SEED, lambda original, context: self._op_seeds.randint(0, _LARGEST_SEED))

    def _set_seed(self, original: Any, context: Any, seed: Any) -> None:
        self._seed = seed
        self._op_seeds = random.Random(seed if seed is None else int(np.array(seed)))
        self._offsets.clear()

    def draw_of(self, op: str, count: int, inputs: list[TfTensor], attrs: Attrs) -> Callable[[], list[Any]]:
        """Make the call that stands for a seeded op, whose kernel's cached counter belongs to the user's stream.

        That of one of `STATELESS_OPS` gives the same numbers each time, so they need not be kept.
        """
        named = attrs_by_name(attrs)
        seed, seed2 = named.get("seed") or 0, named.get("seed2") or 0
        if op not in STATELESS_OPS:
            salted = flat_attrs(named | {"seed2": seed2 ^ _SALT}) if seed or seed2 else attrs
            return partial(internals.run_op, op, count, inputs, salted)
        if seed == seed2 == 0:
            seed = secrets.randbits(63)
        # The stateless op gives the numbers that a fresh kernel with these seeds would draw.
        offset = self._offsets.get((op, attrs), 0)
        self._offsets[op, attrs] = offset + _BLOCKS_PER_ELEMENT * int(np.prod(internals.view_of(inputs[0])))
        key, counter = (np.array(words, np.int64).view(np.uint64) for words in ([seed], [offset, seed2]))
        state = [internals.plain_constant(part) for part in (key, counter, np.int32(_PHILOX))]
        stateless_attrs = ("dtype", named.get("dtype", named.get("Tout")), "Tshape", named["T"])
        return partial(internals.run_op, STATELESS_OPS[op], 1, [inputs[0], *state, *inputs[1:]], stateless_attrs)
