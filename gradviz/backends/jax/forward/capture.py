"""The log of a run: arrays are known by their identity, and every op on them becomes a step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from gradviz.backends.jax import internals
from gradviz.backends.jax.arrays import copy_of
from gradviz.backends.jax.forward.lineage import Lineage
from gradviz.backends.jax.forward.ops import Op
from gradviz.backends.jax.forward.places import Places
from gradviz.backends.jax.forward.residuals import Residuals
from gradviz.backends.jax.holds import JaxHolds
from gradviz.backends.jax.log_types import JaxLog, JaxPass, JaxStep, JaxValue
from gradviz.backends.jax.meter import Meter
from gradviz.backends.jax.remains import as_held
from gradviz.backends.jax.vocabulary import FRAMEWORK
from gradviz.record.keeping.keeper import Keeper
from gradviz.record.log import OWN_TAPE, Log, Raised, Value
from gradviz.record.run import Run
from gradviz.trace.model import FailureKind
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack


class Capture:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.log: JaxLog = Log(run.stacks, as_held)
        self.places = Places(run.stacks)
        self.lineage = Lineage(self.log, run)
        self.trace: Any = None  # the JAX trace that feeds this capture
        self.tapes = frozenset({OWN_TAPE})  # one more for each differentiated function that is running
        self.values: dict[int, JaxValue] = {}  # by the array's id, for as long as that lives
        self.meter = Meter()
        self.holds = JaxHolds(self.values, self.meter)
        self.keeper = Keeper(self.log, self.holds, run.keeps_anchors)
        self.residuals = Residuals(self.keeper)
        self.mesh: Any = None  # the last one that was set around an op
        # Of the functions around each op: candidates for the parameters, kept only if nothing else says which they are.
        self.first_arguments: dict[Stack, list[tuple[str, object]]] | None = None
        self.has_exits = False
        self.has_unseen_gradients = False  # JAX differentiated where no pass could be observed
        self._from_host: dict[int, tuple[Any, object, Stack]] = {}  # arrays just made, and from what

    @property
    def is_differentiating(self) -> bool:
        return len(self.tapes) > 1

    def levels(self) -> list[Any] | None:
        """List the transformations above the recording. None while code is staged, or gradviz itself computes."""
        return internals.eager_levels(self.trace)

    @contextmanager
    def on_tape(self, tape: int) -> Iterator[None]:
        old = self.tapes
        self.tapes = old | {tape}
        try:
            yield
        finally:
            self.tapes = old

    def add(self, op: str, role: Role, inputs: Sequence[jax.Array]) -> JaxStep:
        self.run.count_op()
        self.keeper.tidy()
        self.mesh = internals.mesh_in_force() or self.mesh
        stack = self.places.stack()
        self.log.scope = self.places.scope()
        if self.first_arguments is not None and not self.is_differentiating:
            self.first_arguments[stack] = self.places.first_arguments()
        values = [self.value_of(array, stack) for array in inputs]
        self.residuals.note_use(values)
        return self.log.add(op, role, values, stack, self.tapes)

    def record(self, name: str, role: Role, op: Op, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """Run an op as a step."""
        step = self.add(name, role, inputs)
        step.call = op
        return self.produce(step, self.attempt(step, lambda: op.run(*inputs)))

    def attempt(self, step: JaxStep, compute: Callable[[], Sequence[Any]]) -> Sequence[jax.Array]:
        try:
            with self.run.journaled(FRAMEWORK, step.op, step.stack):
                with internals.unrecorded():
                    outputs = compute()
                # Dispatch is asynchronous. Without the wait a later op would take the blame, and reading a result for
                # which there was no memory aborts the process.
                jax.block_until_ready(outputs)
                return outputs
        except Exception as error:
            self.log.raised.append(Raised(FailureKind.FORWARD, error, step))
            raise

    def produce(self, step: JaxStep, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Make these the step's outputs. One that is known already is copied, so that each has its own identity."""
        derived = any(value.derived for value in step.inputs)
        for array in arrays:
            if id(array) in self.values or not isinstance(array, jax.Array):
                array = copy_of(array)
            value = self.values[id(array)] = Value(step, array, derived)
            step.outputs.append(value)
        if step.during is None and not self.is_differentiating:
            self.lineage.follow(step)
        return [value.live for value in step.outputs]

    def add_derivative(
        self, name: str, op: Op, inputs: Sequence[JaxValue], outputs: Sequence[jax.Array], of: JaxStep, during: JaxPass
    ) -> list[jax.Array]:
        """Add a step of the code's backward pass, which a later loss may differentiate again."""
        if self.is_differentiating:
            self.residuals.note_use(inputs)
        self.keeper.tidy()
        self.log.scope = of.scope
        step = self.log.add(name, Role.OTHER, list(inputs), of.stack, self.tapes)
        step.call = op
        step.during = during
        step.derivative_of = of
        return self.produce(step, outputs)

    def value_of(self, array: jax.Array, stack: Stack) -> JaxValue:
        """Find an array's value in the log. One that was not met before becomes a new leaf."""
        if (value := self.values.get(id(array))) is not None:
            return value
        is_from_before = isinstance(array, jax.Array | jax.Ref) and id(array) not in self._from_host
        _, origin, stack = self._from_host.pop(id(array), (None, array, stack))
        role = Role.INPUT if is_from_before else Role.CONSTANT
        step = self.log.add(role.capitalize(), role, [], stack)
        step.origin = None if is_from_before else _as_written(origin)
        # The code may go on to change a NumPy array in place.
        live = array.copy() if isinstance(array, np.ndarray) else array
        value = Value(step, live, derived=is_from_before or self.has_exits)
        step.outputs.append(value)
        if isinstance(array, jax.Array | jax.Ref):
            self.values[id(array)] = value
        return value

    def may_be_derived(self, array: jax.Array) -> bool:
        """Say whether it may depend on a parameter. One from before the run may, though no op has met it yet."""
        value = self.values.get(id(array))
        return id(array) not in self._from_host if value is None else value.derived

    def note_from_host(self, array: jax.Array, origin: object) -> None:
        """Remember what an array was made from. It becomes a leaf only if an op uses it."""
        self._from_host[id(array)] = (array, origin, self.places.stack())

    def drop_arrays(self) -> None:
        """Let go of the arrays that are held beside the log."""
        self.meter.flush()
        self.places.close()
        self.residuals.end_doubt()
        self._from_host.clear()
        self.first_arguments = None
        for parameter in self.lineage.parameters:
            parameter.first_array, parameter.last_arrays = None, []

    def close(self) -> None:
        self.drop_arrays()
        self.lineage.close()
        self.values.clear()
        self.holds.close()
        self.meter.close()


def _as_written(origin: object) -> object:
    """Take a value of Python's or NumPy's out of the type in which JAX has wrapped it."""
    if isinstance(origin, internals.HostArray):
        if not origin.ndim:
            return origin.item()
        return origin if origin.base is None else origin.base
    return next((kind(origin) for kind in (float, int) if isinstance(origin, kind)), origin)
