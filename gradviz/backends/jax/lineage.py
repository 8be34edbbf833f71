"""Following parameters through updates. JAX has no variables: each step's weights are new arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradviz.backends.jax.measure import shape_of
from gradviz.backends.log import Holder, Log, PassRecord, Step, UpdateRecord, Value
from gradviz.backends.loops import LoopLimit
from gradviz.trace.roles import Role

_SHIFTS = frozenset({Role.ADD, Role.SUBTRACT})
_ELEMENTWISE = frozenset({*_SHIFTS, Role.MULTIPLY, Role.DIVIDE, Role.CAST, Role.MOVE, Role.SELECT, Role.CLIP})


@dataclass(slots=True, eq=False)
class Parameter:
    """One leaf of a differentiated pytree, across iterations."""

    path: str
    tree: str  # what the code calls the whole pytree
    holders: list[Holder] = field(default_factory=list)  # one for each pass that it is a source of
    last_pass: PassRecord | None = None


class Lineage:
    def __init__(self, log: Log, loops: LoopLimit) -> None:
        self._log = log
        self._loops = loops
        self.parameters: list[Parameter] = []
        self.versions: dict[Value, tuple[Parameter, ...]] = {}  # several, where one array initialises many leaves
        self.from_gradients: set[Value] = set()
        self._by_place: dict[object, Parameter] = {}
        self._passes_at_update = 0

    def parameter_at(self, place: object, origin: Value, path: str, tree: str, taken: set[Parameter]) -> Parameter:
        """The parameter that this leaf is a version of: by its history, else by its place in the code."""
        key = (place, path, shape_of(origin.live))
        kin = [parameter for parameter in self.versions.get(origin, ()) if parameter not in taken]
        known = self._by_place.get(key)
        parameter = known if known is not None and (known in kin or not kin) else next(iter(kin), None)
        if parameter is None or parameter in taken:
            parameter = Parameter(path, tree)
            self.parameters.append(parameter)
        self._by_place[key] = parameter
        if parameter not in self.versions.get(origin, ()):
            self.versions[origin] = (*self.versions.get(origin, ()), parameter)
        taken.add(parameter)
        return parameter

    def follow(self, step: Step) -> None:
        """For a step outside of every differentiated function."""
        uses_gradient = not self.from_gradients.isdisjoint(step.inputs)
        if uses_gradient:
            self.from_gradients.update(step.outputs)
        if not self._log.passes or step.role not in _ELEMENTWISE or len(step.outputs) != 1:
            return
        new = step.outputs[0]
        old = next((v for v in step.inputs if v in self.versions and shape_of(v.live) == shape_of(new.live)), None)
        if old is not None:
            self.versions[new] = self.versions[old]
            # A frozen parameter is updated too, by zeros that come from no gradient.
            if step.role in _SHIFTS:
                self._note_update(self.versions[old], step, uses_gradient)

    def is_updated(self, value: Value | None) -> bool:
        return value in self.versions and value in self.from_gradients

    def close(self) -> None:
        self.versions.clear()
        self.from_gradients.clear()

    @property
    def _is_updating(self) -> bool:
        return self._passes_at_update == len(self._log.passes)

    def _note_update(self, parameters: Sequence[Parameter], step: Step, uses_gradient: bool) -> None:
        updated = [parameter for parameter in parameters if parameter.last_pass is not None]
        if not updated:
            return
        if not self._is_updating:
            self._passes_at_update = len(self._log.passes)
            self._log.updates.append(UpdateRecord([], step.stack, []))
        update = self._log.updates[-1]
        for parameter in updated:
            assert parameter.last_pass is not None
            parameter.last_pass.applied |= uses_gradient
            update.holders.append(parameter.holders[-1])
        if uses_gradient:
            update.values.append(step.outputs[0])
            self._loops.note_update(updated)
