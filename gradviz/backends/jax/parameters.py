"""Making parameters of arrays, and naming them by their paths."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.forward.lineage import Parameter
from gradviz.backends.jax.log_types import JaxHolder, JaxPass
from gradviz.backends.jax.measure import dtype_name, shape_of
from gradviz.backends.jax.remains import as_held
from gradviz.backends.jax.trees import Leaves
from gradviz.backends.jax.wrt_paths import matching_paths
from gradviz.listing import first_few
from gradviz.record.log import Holder
from gradviz.record.source.names import named_objects, unique_name
from gradviz.trace.model import Weight
from gradviz.trace.roles import Role
from gradviz.trace.source import NO_STACK, Stack


class Naming:
    def __init__(self, capture: Capture, namespaces: Sequence[Mapping[str, object]]) -> None:
        self._capture = capture
        self._names: dict[int, str] = {}  # by the array's id
        for name, found in named_objects(namespaces):
            if issubclass(type(found), np.ndarray) or type(found).__module__.startswith("jax"):
                self._names.setdefault(id(found), name)
        self._taken: dict[str, Weight] = {}
        self._counts: dict[str, int] = {}

    def named(self, leaves: Leaves) -> Leaves:
        """Give each leaf without a path the name of the variable that holds it."""
        return [(path or self._names.get(id(leaf), "wrt"), leaf) for path, leaf in leaves]

    def hold(self, leaves: Leaves, is_named: bool) -> list[JaxHolder]:
        """Make parameters of arrays that the code used as they were, and not through a differentiated argument."""
        holders = []
        for path, leaf in leaves:
            value = self._capture.value_of(leaf, NO_STACK)
            if value.holder is None:
                value.holder = Holder(leaf, False, [value])
                self._capture.log.holders.append(value.holder)
            if value.holder.weight is None:
                value.holder.weight = self._weight(path, leaf, is_named)
                holders.append(value.holder)
        return holders

    def name_sources(self, records: Sequence[JaxPass], wrt: Leaves | None, variables: Leaves) -> Leaves:
        """Name what the code's own passes differentiate. Returns the leaves of `wrt` that are none of that."""
        lineage = self._capture.lineage
        sources = {holder for record in records for holder in record.sources}
        parameters = [each for each in lineage.parameters if not sources.isdisjoint(each.holders)]
        names: dict[Parameter, str] = {}
        others: Leaves = []
        in_use = set(parameters)
        for path, leaf in wrt or ():
            candidates = self._parameters_of(leaf)
            if parameter := next((each for each in candidates if each in in_use and each not in names), None):
                names[parameter] = path
            else:
                others.append((path, leaf))
        if not names:  # parameters that reach the pass by a copy, or after many updates, still have their paths
            names, others = self._match_by_path(parameters, others)
        # A `wrt` that has nothing to do with this run must not hide its faults.
        is_named = bool(names) or any(id(leaf) in self._capture.values for _, leaf in others)
        if not is_named:
            names = self._default_names(parameters, variables)
        for parameter, name in names.items():
            holders = [holder for holder in parameter.holders if holder in sources]
            weight = self._weight(name, holders[0].live, is_named)
            for holder in holders:
                holder.weight = weight
        return others

    def label_leaves(self) -> None:
        for step in self._capture.log.steps:
            if step.role in (Role.INPUT, Role.CONSTANT):
                known_as = as_held(step.outputs[0].live if step.origin is None else step.origin)
                step.label = self._names.get(id(known_as), "")

    def _match_by_path(self, parameters: Sequence[Parameter], wrt: Leaves) -> tuple[dict[Parameter, str], Leaves]:
        """Name parameters by equal paths in `wrt`. Gives those names, and the rest of `wrt`."""
        pytrees: dict[tuple[str, Stack], dict[str, Parameter]] = defaultdict(dict)
        for parameter in parameters:
            pytrees[parameter.tree, parameter.holders[0].versions[0].step.stack][parameter.path] = parameter
        names: dict[Parameter, str] = {}
        unclaimed = {path: shape_of(leaf) for path, leaf in wrt}
        for (tree, _), members in pytrees.items():
            shapes = {path: shape_of(parameter.holders[0].live) for path, parameter in members.items()}
            for own, path in matching_paths(tree, shapes, unclaimed).items():
                names[members[own]] = path
                del unclaimed[path]
        rest = [(path, leaf) for path, leaf in wrt if path in unclaimed]
        if not names:
            return names, rest
        # These arrays are as outdated as those that matched, so it says nothing that the code never read them.
        if outdated := [f"`{path}`" for path, leaf in rest if id(leaf) not in self._capture.values]:
            self._capture.run.note_unchecked(f"The code took no gradient by {first_few(outdated, 1)} of `wrt`.")
        return names, [(path, leaf) for path, leaf in rest if id(leaf) in self._capture.values]

    def _default_names(self, parameters: Sequence[Parameter], variables: Leaves) -> dict[Parameter, str]:
        """Name parameters by their paths, behind their pytree's name where two pytrees share a path."""
        uses = Counter(parameter.path for parameter in parameters)
        clashing = {parameter.tree for parameter in parameters if uses[parameter.path] > 1}
        names = {p: f"{p.tree}/{p.path}" if p.tree in clashing and p.tree != p.path else p.path for p in parameters}
        for path, array in variables:
            names |= {each: path for each in self._parameters_of(array)[:1] if each in names}
        return names

    def _parameters_of(self, array: jax.Array) -> tuple[Parameter, ...]:
        value = self._capture.values.get(id(array))
        return () if value is None else self._capture.lineage.versions.get(value, ())

    def _weight(self, name: str, array: jax.Array, is_named: bool) -> Weight:
        name = unique_name(name, self._taken, self._counts)
        self._taken[name] = Weight(name, shape_of(array), dtype_name(array), named=is_named)
        return self._taken[name]
