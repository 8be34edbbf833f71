"""The variables as they were before the step. A read shares the variable's memory, so only a write costs a copy."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals, state
from gradviz.backends.tensorflow.log_types import TfTensor, TfVariable
from gradviz.record.cpython.patches import Patches


class Snapshot:
    """Saves each variable before the step first writes it."""

    def __init__(self) -> None:
        self._saved: state.Moment = {}
        self._newest: int | None = None  # until training begins: the id of the last tensor from before the step
        self._used: dict[int, weakref.ref[Any]] = {}  # by id: the saved variables that the step's eager code has used
        self._read_ahead: dict[int, TfTensor] = {}  # by key: the values of those that the step before has used

    def install(self, patches: Patches) -> None:
        """Hook one step. It will probably use the variables of the last, and one op for all is far quicker."""
        self._newest = internals.next_tensor_id()
        likely = [variable for each in self._used.values() if (variable := each()) is not None]
        self._read_ahead = {_key(variable): value for variable, value in values_of(likely)}
        self._used = used = {}
        owner, name = internals.VARIABLE_HANDLE
        hooked = patches.guard(getattr(owner, name).fget, self._handle)
        # This runs several times for every op, so it is kept to one Python call.
        patches.replace(
            owner, name, property(lambda each: internals.handle_of(each) if id(each) in used else hooked(each))
        )

    def end_set_up(self) -> None:
        """Save the variables that the step has made too, from now on. Weights that it loaded into them stay."""
        self._newest = None

    def values(self) -> list[tuple[Any, Any]]:
        """List the saved variables, each with its value from before the step."""
        return [(variable, value) for variable, value in self._saved.values() if value is not None]

    def before(self, variable: TfVariable) -> TfTensor | None:
        """Give a variable's value from before the step. None if nothing can have written it since."""
        return self._saved.get(_key(variable), (None, None))[1]

    def keep(self, variables: Iterable[TfVariable]) -> list[tuple[TfVariable, TfTensor]]:
        """Save the variables that a graph is about to write, and give their values of now."""
        pairs = values_of(variables)
        self._saved.update({key: pair for pair in pairs if self._is_wanted(key := _key(pair[0]))})
        return pairs

    def restore(self) -> None:
        for variable, value in self.values():
            state.write(variable, value)

    def clear(self) -> None:
        self._saved, self._read_ahead = {}, {}

    def _is_wanted(self, key: int) -> bool:
        return key not in self._saved and (self._newest is None or key < self._newest)

    def _handle(self, original: Any, variable: TfVariable) -> Any:
        """Save a variable when its handle is asked for, which every eager write does first."""
        handle = original(variable)
        is_eager = type(handle) is internals.EagerTensor and tf.executing_eagerly()
        if is_eager and self._is_wanted(key := internals.tensor_id(handle)):
            self._saved[key] = (variable, None)  # reading asks for the handle too
            if (value := self._read_ahead.get(key)) is None and (value := state.read(variable)) is None:
                del self._saved[key]
            else:
                self._saved[key], self._used[id(variable)] = (variable, value), weakref.ref(variable)
        return handle


def values_of(variables: Iterable[TfVariable]) -> list[tuple[TfVariable, TfTensor]]:
    """Read the variables that have a value, with one op for each device."""
    by_device: dict[str, list[TfVariable]] = defaultdict(list)
    for variable in variables:
        by_device[internals.handle_of(variable).device].append(variable)
    pairs: list[tuple[TfVariable, Any]] = []
    for group in by_device.values():
        try:
            pairs += zip(group, internals.read_all(group), strict=True)
        except tf.errors.OpError:  # one of them has no value yet
            pairs += [(variable, state.read(variable)) for variable in group]
    return [
        (variable, value)
        for variable, value in pairs
        if value is not None and (internals.element_count(value) or state.has_value(variable))
    ]


def _key(variable: TfVariable) -> int:
    return internals.tensor_id(internals.handle_of(variable))
