"""Deciding which variables and tensors are the parameters, and what to call them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.capture import Capture
from gradviz.backends.tensorflow.forward.layers import (
    Owned,
    all_layers,
    as_variable,
    own_name,
    owned_variables,
    variables_of,
)
from gradviz.backends.tensorflow.holds import existing
from gradviz.backends.tensorflow.log_types import (
    Husk,
    TfHolder,
    TfPass,
    TfStep,
)
from gradviz.errors import WrongValueError
from gradviz.record.log import ancestry
from gradviz.record.source.freezes import guess_flag_line, idle_flag_on
from gradviz.record.source.names import WORD, Leaves, flatten_wrt, last_word, named_objects, unique_name
from gradviz.trace.model import IdleFlag, Weight
from gradviz.trace.roles import Role
from gradviz.trace.source import NO_STACK


def wrt_leaves(wrt: object) -> Leaves:
    leaves = flatten_wrt(wrt, _members)
    if not leaves:
        raise WrongValueError("wrt holds no variable: build the model first, or leave wrt out.")
    return leaves


def _members(item: object) -> list[tuple[str, object]] | None:
    if (variable := as_variable(item)) is not None:
        return [("", variable)]
    if isinstance(item, tf.Tensor):
        return [("", item)]
    owned = variables_of(item)
    return None if owned is None else [(each.name, each.variable) for each in owned]


def _is_further_copy(holder: TfHolder) -> bool:
    """Say whether it is a distributed variable's copy on a device other than the first."""
    return holder.is_variable and internals.first_copy(holder.live) is not holder.live


def _made_from(leaf: TfStep) -> object:
    """Give the object that the code had for a leaf: the source of a constant, else the tensor. None if it is gone."""
    live = leaf.outputs[0].live
    if leaf.origin is None:
        return existing(live)
    return live.origin() if type(live) is Husk else leaf.origin


class Naming:
    """What the layers and the user's namespaces say about the variables of one run."""

    def __init__(
        self,
        capture: Capture,
        layers: Sequence[Any],
        namespaces: Sequence[Mapping[str, object]],
        originals: Mapping[int, Any],
    ) -> None:
        self._capture = capture
        self._layers = layers
        self._names: dict[int, str] = {}  # by the object's id
        self._owners: list[tuple[str, object]] = []
        for name, found in named_objects(namespaces):
            if (variable := as_variable(found)) is not None:
                self._names.setdefault(id(variable), name)
            elif type(found) in (internals.EagerTensor, np.ndarray):
                self._names.setdefault(id(found), name)
            elif issubclass(type(found), tf.__internal__.tracking.AutoTrackable):
                self._owners.append((name, found))
        self._names |= {key: self._names[id(each)] for key, each in originals.items() if id(each) in self._names}
        self._called: dict[int, Owned] = {}
        for owned in owned_variables(layers):
            known = self._called.get(id(owned.variable))
            if known is None or known.untracked_by:
                self._called[id(owned.variable)] = owned
        self._taken: dict[str, Weight] = {}
        self.chosen: list[TfHolder] = []  # in the order of `wrt`, else of first use
        self._counts: dict[str, int] = {}

    def choose(self, leaves: Leaves | None, passes: Sequence[TfPass]) -> None:
        """Give a `Weight` to each holder that is a parameter."""
        if leaves is None:
            self._choose_by_use(passes)
        else:
            self._choose_given(leaves, passes)
        for holder in list(self._capture.log.holders):
            if _is_further_copy(holder):
                holder.weight = self._capture.holder_of(internals.first_copy(holder.live)).weight
                if holder.weight is not None:
                    self.chosen.append(holder)
        self._note_idle_flags()

    def _note_idle_flags(self) -> None:
        stacks, weights = self._capture.run.stacks, {id(holder.live): holder.weight for holder in self.chosen}
        for name, owner in (*self._owners, *((layer.name, layer) for layer in all_layers(self._layers))):
            if flag := idle_flag_on(owner, name, stacks):
                for weight in filter(None, (weights.get(id(owned.variable)) for owned in variables_of(owner) or ())):
                    weight.idle_flag = weight.idle_flag or flag
        overridden = [weights.get(key) for key in self._capture.updated_frozen & self._called.keys()]
        line = guess_flag_line([""], "trainable", False, stacks) if overridden else None
        for weight in filter(None, overridden):
            weight.idle_flag = IdleFlag("trainable = False", "", line or NO_STACK)

    def _choose_given(self, leaves: Leaves, passes: Sequence[TfPass]) -> None:
        for name, leaf, by_itself in leaves:
            holder = self._capture.holder_of(leaf)
            if holder.weight is None:
                self._make_parameter(holder, name, named=by_itself or self.is_trainable(holder))
        for record in passes:
            for holder in record.sources:
                if holder.is_variable:
                    continue
                self._inherit_weight(holder)
                # The code asked for this gradient and got None, which must be reported though `wrt` leaves it out.
                if holder.weight is None and record.gradients.of_sources.get(holder, True) is None:
                    self._make_parameter(holder, None, named=False)

    def _choose_by_use(self, passes: Sequence[TfPass]) -> None:
        """Choose the passes' sources, the trainable variables that were read, and those of the layers that ran."""
        capture = self._capture
        for owned in self._called.values():
            capture.holder_of(owned.variable)
        sources = {holder for record in passes for holder in record.sources}
        read = {h for h in capture.log.holders if h.is_variable and h.live.trainable and h.versions}
        # An integer counter is trainable by default, like any variable. It counts only if a loss was seen to use it.
        if counters := {holder for holder in read if holder.live.dtype.is_integer}:
            roots = (root for each in passes for root in each.roots)
            read -= counters - {value.holder for value in ancestry(roots, ends_at=lambda step: step.link is not None)}
        for holder in capture.log.holders:
            is_parameter = holder in read or holder in sources or id(holder.live) in self._called
            if is_parameter and not _is_further_copy(holder):
                self._make_parameter(holder, None, named=False)

    def _inherit_weight(self, holder: TfHolder) -> None:
        """Let the result of `w = w - rate * g` stand for the parameter that it was computed from."""
        behind = (value.holder.weight for value in ancestry(holder.versions) if value.holder and value.holder.weight)
        alike = [weight for weight in behind if weight.shape == tuple(holder.live.shape)]
        if holder.weight is None and alike and holder.versions[0].step.role in (Role.ADD, Role.SUBTRACT):
            holder.weight = next((w for w in alike if w.name == self._names.get(id(holder.live))), alike[0])
            self.chosen.append(holder)

    def name_sources(self, record: TfPass) -> None:
        """Name the pass's tensors as the code did at that time, since `w` is another tensor in each iteration."""
        if all(holder.is_variable for holder in record.sources):
            return
        unnamed = {id(holder.live) for holder in record.sources}
        for name, found in named_objects([record.names]):
            variable = as_variable(found)
            key = id(found if variable is None else variable)
            if key in unnamed:
                unnamed.remove(key)
                self._names[key] = name

    def label_leaves(self) -> None:
        for step in self._capture.log.steps:
            if step.role is Role.STATE:
                holder = step.outputs[0].holder
                step.label = self._name(holder) if holder is not None else ""
            elif step.role in (Role.INPUT, Role.CONSTANT) and len(step.outputs) == 1:
                from_before = step.origin is None or isinstance(step.origin, np.ndarray)
                name = self._names.get(id(_made_from(step)))
                if from_before and name is not None:
                    step.label = name

    def aliases(self) -> dict[TfHolder, set[str]]:
        """List the words by which source code may refer to each parameter, or to a layer that owns it."""
        holders = {id(holder.live): holder for holder in self._capture.log.holders if holder.weight is not None}
        aliases: dict[TfHolder, set[str]] = {}
        for key, holder in holders.items():
            assert holder.weight is not None
            names = (holder.weight.name.rpartition("/")[2], self._names.get(key, "").partition("[")[0])
            aliases[holder] = {words[-1] for name in names if (words := WORD.findall(name))}
        for name, owner in self._owners:
            for owned in variables_of(owner) or ():
                if id(owned.variable) in holders and name != "self":
                    aliases[holders[id(owned.variable)]].update(last_word(name))
        return aliases

    def is_trainable(self, holder: TfHolder) -> bool:
        owned = self._called.get(id(holder.live))
        return owned.trainable if owned else not holder.is_variable or bool(holder.live.trainable)

    def _name(self, holder: TfHolder) -> str:
        if (owned := self._called.get(id(holder.live))) is not None:
            return owned.name
        if holder.is_variable and (own := own_name(holder.live)):
            return own
        return self._names.get(id(holder.live)) or ("variable" if holder.is_variable else "tensor")

    def _make_parameter(self, holder: TfHolder, name: str | None, named: bool) -> None:
        self.chosen.append(holder)
        name = name or self._name(holder)
        lengths = holder.live.shape.as_list() if holder.live.shape.rank is not None else []
        shape = tuple(length or 0 for length in lengths)
        if not holder.is_variable and not named and name in self._taken and self._taken[name].shape == shape:
            holder.weight = self._taken[name]  # the same name, rebound by a hand-written update
            return
        owned = self._called.get(id(holder.live))
        name = unique_name(name, self._taken, self._counts)
        holder.weight = self._taken[name] = Weight(
            name,
            shape,
            holder.live.dtype.name,
            trainable=self.is_trainable(holder),
            named=named,
            is_variable=holder.is_variable,
            network=owned.network if owned else None,
            untracked_by=owned.untracked_by if owned else None,
            made_at=self._capture.run.stacks.made_at(owned.layer if owned else None),
        )
