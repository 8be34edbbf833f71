"""Following parameters through updates. JAX has no variables: each step's weights are new arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax

from gradviz.backends.jax.log_types import JaxHolder, JaxLog, JaxPass, JaxStep, JaxValue
from gradviz.backends.jax.measure import shape_of
from gradviz.backends.jax.remains import as_held
from gradviz.record.run import Run
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack

_SHIFTS = frozenset({Role.ADD, Role.SUBTRACT})
_ELEMENTWISE = frozenset({*_SHIFTS, Role.MULTIPLY, Role.DIVIDE, Role.CAST, Role.MOVE, Role.SELECT, Role.CLIP})


@dataclass(slots=True, eq=False)
class Parameter:
    """One leaf of a differentiated pytree, across iterations."""

    path: str
    tree: str  # what the code calls the whole pytree
    is_from_weights: bool  # it is, or was computed from, the checked function's first argument or `wrt`
    is_weight: bool  # it is a leaf of that argument itself
    updates_in_a_row: int = 0  # that lead up to its latest pass
    holders: list[JaxHolder] = field(default_factory=list)  # one for each pass that it is a source of
    last_pass: JaxPass | None = None
    gradient_shape: tuple[int, ...] = ()  # if its last pass ran under vmap
    source: JaxHolder | None = None  # in that pass. One that ran inside it has a later holder, and ended earlier.
    origin: JaxValue | None = None  # what the code handed to that pass
    shifts: list[JaxValue] = field(default_factory=list)  # the sums made of it since its last pass
    # The log may let go of these arrays, and the parameter's change is measured between them.
    first_array: jax.Array | None = None
    last_arrays: list[jax.Array] = field(default_factory=list)  # of that pass's source, and of the sums

    def add_source(self, holder: JaxHolder) -> None:
        """Note that a pass begins, which differentiates by this copy of the parameter."""
        self.first_array = self.first_array if self.holders else holder.live
        self.holders.append(holder)
        self.shifts, self.last_arrays = [], [holder.live]

    @property
    def newest(self) -> JaxValue:
        """The value that it would begin the next step with.

        Weight decay, line searches and moving averages make sums of it too. The new value is the last that adds to the
        old one itself, other than a difference between the two.
        """
        source: JaxValue = (self.source or self.holders[-1]).versions[0]
        for shift in self.shifts[::-1]:
            operands = set(map(_before_casts, shift.step.inputs))
            is_difference = shift.step.role is Role.SUBTRACT and not operands.isdisjoint(self.shifts)
            if not operands.isdisjoint({source, self.origin}) and not is_difference:
                return shift
        return self.shifts[0] if self.shifts else source


def _before_casts(value: JaxValue) -> JaxValue:
    while value.step.role is Role.CAST:
        value = value.step.inputs[0]
    return value


class Lineage:
    def __init__(self, log: JaxLog, run: Run) -> None:
        self._log = log
        self._run = run
        self.parameters: list[Parameter] = []
        self.versions: dict[JaxValue, tuple[Parameter, ...]] = {}  # several, where one array initialises many leaves
        self.from_gradients: set[JaxValue] = set()
        self.weight_ids: set[int] = set()  # of the arrays in the checked function's first argument or `wrt`
        self.are_weights_named = False  # by `wrt`
        self.has_pass_by_weights = False
        self._has_updated_weights = False
        self._from_weights: set[JaxValue] = set()
        self._by_place: dict[object, Parameter] = {}
        self._reads: dict[int, list[JaxValue]] = {}  # of each reference as a whole, by its id
        self._reads_beside: dict[JaxValue, list[JaxValue]] = {}  # for each of those, the list that it is in
        self._passes_at_update = 0

    def set_weights(self, arrays: Sequence[jax.Array], are_named: bool) -> None:
        self.weight_ids = set(map(id, arrays))
        self.are_weights_named = are_named

    def parameter_at(self, stack: Stack, origin: JaxValue, path: str, tree: str, taken: set[Parameter]) -> Parameter:
        """Find or make the parameter that this leaf is a version of: by its history, else by its place in the code."""
        # SciPy's optimizers hand over fresh NumPy arrays, from several of their own lines.
        place = tuple(stack.user_frames) if origin.step.role is Role.CONSTANT else stack
        key = (place, path, shape_of(origin.live))
        earlier = [parameter for parameter in self.versions.get(origin, ()) if parameter not in taken]
        known = self._by_place.get(key)
        parameter = earlier[0] if earlier and known not in earlier else known
        if parameter is None or parameter in taken:
            parameter = Parameter(path, tree, self._comes_from_weights(origin), self._is_weight(origin))
            self.has_pass_by_weights |= parameter.is_from_weights
            self.parameters.append(parameter)
        self._by_place[key] = parameter
        parameter.updates_in_a_row = parameter.updates_in_a_row + 1 if self.is_updated(origin) else 0
        for value in self._reads_beside.get(origin, [origin]):
            if parameter not in self.versions.get(value, ()):
                self.versions[value] = (*self.versions.get(value, ()), parameter)
        taken.add(parameter)
        return parameter

    def follow(self, step: JaxStep) -> None:
        """Note the new versions and the update that a step outside of every differentiated function makes."""
        if self.weight_ids and any(map(self._comes_from_weights, step.inputs)):
            self._from_weights.update(step.outputs)
        uses_gradient = not self.from_gradients.isdisjoint(step.inputs)
        if uses_gradient:
            self.from_gradients.update(step.outputs)
        if not self._log.passes or step.role not in _ELEMENTWISE or len(step.outputs) != 1:
            return
        new = step.outputs[0]
        old = next((v for v in step.inputs if self._may_become(v, new)), None)
        if old is not None:
            self.versions[new] = self.versions[old]
            # A frozen parameter is updated too, by zeros that come from no gradient.
            if step.role in _SHIFTS:
                self._note_update(self.versions[old], step, uses_gradient)

    def follow_reference(self, reference: jax.Ref, step: JaxStep) -> None:
        """Take all whole reads of a reference for versions of one parameter, and `addupdate` for its update."""
        reads = self._reads.setdefault(id(reference), [])
        held = self.versions.get(reads[-1], ()) if reads else ()
        if step.op == "addupdate" and held:
            self._note_update(held, step, step.outputs[0] in self.from_gradients)
        elif step.op == "get" and shape_of(step.outputs[0].live) == shape_of(reference):
            reads.append(step.outputs[0])
            self._reads_beside[step.outputs[0]] = reads
            if held:
                self.versions[step.outputs[0]] = held

    def is_updated(self, value: JaxValue | None) -> bool:
        return value in self.versions and value in self.from_gradients

    def close(self) -> None:
        self.versions.clear()
        self.from_gradients.clear()
        self._from_weights.clear()
        self._reads.clear()
        self._reads_beside.clear()

    def _may_become(self, old: JaxValue, new: JaxValue) -> bool:
        """Say whether `old` is a version of a parameter, and `new` has a shape that its next version can have.

        Under `vmap`, one that starts out the same for all, such as a bias of zeros, gains the axes of its gradient.
        """
        if old not in self.versions:
            return False
        before, after = shape_of(old.live), shape_of(new.live)
        mapped = self.versions[old][0].gradient_shape
        if before == after or not mapped:
            return before == after
        is_widened = len(before) <= len(after) == len(mapped) and math.prod(before) <= math.prod(after)
        return is_widened and all(length in (1, full) for length, full in zip(after, mapped, strict=True))

    def _comes_from_weights(self, value: JaxValue) -> bool:
        return value in self._from_weights or self._is_weight(value)

    def _is_weight(self, value: JaxValue) -> bool:
        return id(as_held(value.live)) in self.weight_ids

    @property
    def _is_updating(self) -> bool:
        return self._passes_at_update == len(self._log.passes)

    def _note_update(self, parameters: Sequence[Parameter], step: JaxStep, uses_gradient: bool) -> None:
        updated = [parameter for parameter in parameters if parameter.last_pass is not None]
        if not updated:
            return
        if not self._is_updating:
            self._passes_at_update = len(self._log.passes)
            self._log.add_update([], step.stack, [])
        update = self._log.updates[-1]
        for parameter in updated:
            assert parameter.last_pass is not None and parameter.source is not None
            parameter.last_pass.applied |= uses_gradient
            update.holders.append(parameter.source)
            parameter.shifts.append(step.outputs[0])
            parameter.last_arrays.append(step.outputs[0].live)
        if uses_gradient:
            update.values.append(step.outputs[0])
            # Once the weights are known, a loop that updates something else, such as the input, does not train.
            self._has_updated_weights |= any(parameter.is_from_weights for parameter in updated)
            are_known = self.are_weights_named or self._has_updated_weights
            self._run.note_update([parameter for parameter in updated if parameter.is_from_weights or not are_known])
