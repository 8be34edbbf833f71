"""A second pass without a graph or hooks, which cost more than a small op: each op is differentiated by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from gradviz.backends.edits import Edits
from gradviz.backends.log import Gradients, Holder, PassRecord, Step, Value
from gradviz.backends.torch import shortcut
from gradviz.backends.torch.backward import observable_passes
from gradviz.backends.torch.calls import InnerPass
from gradviz.backends.torch.measure import Meter, carries_gradient
from gradviz.backends.torch.reach import Reach
from gradviz.backends.torch.small_ops import Rule, SmallOps, unbroadcast
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array, Stats, norm_of

_STOP, _CUSTOM = Role.STOP, Role.CUSTOM  # an enumeration is slow to ask at every op
_Plan = list[tuple[Callable[..., None], Step, tuple[Any, ...]]]  # for each step a method, and its further arguments


class _NeedsGraph(Exception):
    """An input got no gradient. Only hooks tell whether a derivative refused one, or the result does not use it."""


def can_sweep(reach: Reach, edits: Edits, hooks: Mapping[Holder, list[Any]]) -> bool:
    """Whether only PyTorch's own derivatives take part."""
    if edits.bridges or any(hooks.values()):
        return False
    steps = (step for step, followed in reach.items() if followed and step.role is not _STOP)
    return all(step.call and step.role is not _CUSTOM and type(step.call.function) is not InnerPass for step in steps)


class Sweep:
    """One pass. Like autograd's own, it computes only the gradients that lead to a source, or to a lit cut."""

    def __init__(self, edits: Edits, sources: set[Value], lights_cuts: bool) -> None:
        self._edits = edits
        self._sources = sources
        self._lights_cuts = lights_cuts
        self._wanting: set[Value] = set()
        self._lit: list[Value] = []
        self._totals: dict[Value, Any] = {}  # an array after a small op, else a tensor
        self._measured: dict[Value, Stats | None] = {}  # those totals that have a single share
        self._meter = Meter()
        self._seen = Gradients()

    def run(self, record: PassRecord, reach: Reach, holders: Iterable[Holder]) -> Gradients:
        seen, meter, totals = self._seen, self._meter, self._totals
        with torch.enable_grad(), observable_passes(), np.errstate(all="ignore"):
            plan = self._plan(reach)
            self._seed(record)
            while plan:
                pass_through, step, way = plan.pop()
                pass_through(step, *way)
        for holder in holders:
            parts = [_tensor(totals[value]) for value in holder.versions if value in totals]
            seen.of_sources[holder] = meter.of_source(sum(parts[1:], parts[0])) if parts else None
        for value in self._lit:
            if value in totals and (stats := meter.measure(_tensor(totals[value]))) is not None:
                seen.arrived[value] = stats
        meter.flush()
        return seen

    def _plan(self, reach: Reach) -> _Plan:
        """The steps that pass a gradient on. Only building an op tells which of its outputs can."""
        wanting, rule_for = self._wanting, SmallOps().rule_for
        plan: _Plan = []
        for step, followed in reach.items():
            if wanting.isdisjoint(followed):
                self._start_at(step, step.outputs, is_cut=not followed)
            elif (small := rule_for(step)) is not None:
                wanting.add(step.outputs[0])
                plan.append((self._pass_small, step, small))
            else:
                leaves, outputs = self._build(step)
                plan.append((self._pass_built, step, (leaves, outputs)))
                pairs = list(zip(step.outputs, outputs, strict=True))
                wanting.update(value for value, tensor in pairs if tensor.requires_grad)
                self._start_at(step, [value for value, tensor in pairs if not tensor.requires_grad], is_cut=False)
        return plan

    def _start_at(self, step: Step, values: Sequence[Value], is_cut: bool) -> None:
        """No gradient passes the step, so only a source or a lit cut wants one."""
        for value in values:
            is_lit = self._lights_cuts and is_cut and value.holder is None and bool(step.inputs)
            is_wanted = is_lit or (value in self._sources and not self._edits.stops(step))
            if is_wanted and carries_gradient(value.live.elements()):
                self._wanting.add(value)
                self._lit += [value] if is_lit else []

    def _build(self, step: Step) -> tuple[dict[int, Any], list[Any]]:
        """The op's own graph: its leaves by slot, and its outputs."""
        inputs, leaves = [value.live.usable() for value in step.inputs], {}
        for slot, value in enumerate(step.inputs):
            if value in self._wanting:
                inputs[slot] = leaves[slot] = inputs[slot].detach().requires_grad_()
        return leaves, [inputs[0].clone()] if step.role is _STOP else shortcut.outputs_of(step, step.call, inputs)

    def _seed(self, record: PassRecord) -> None:
        for root, seed in zip(record.roots, record.seeds or [None] * len(record.roots), strict=True):
            if root in self._wanting:
                data = root.live.elements()
                gradient = torch.ones_like(data) if seed is None else seed.to(data).reshape(data.shape)
                self._hand_to(root, gradient, None)

    def _pass_built(self, step: Step, leaves: dict[int, Any], outputs: list[Any]) -> None:
        totals, measure = self._totals, self._meter.measure
        results = {value: tensor for value, tensor in zip(step.outputs, outputs, strict=True) if tensor.requires_grad}
        seeds = {value: _tensor(totals.pop(value)) for value in results if value in totals}
        if not seeds:
            return
        # One of several results may feed another inside the op, as an LSTM's cell state does.
        inner = results if len(results) > 1 else {}
        starts, asked = [results[value] for value in seeds], [*leaves.values(), *inner.values()]
        found = torch.autograd.grad(starts, asked, list(seeds.values()), allow_unused=True)
        for value, gradient in zip(inner, found[len(leaves) :], strict=True) if inner else seeds.items():
            if gradient is not None:
                self._note_arrival(value, gradient, None if inner else self._measured[value])
        for slot, gradient in zip(leaves, found, strict=False):
            if gradient is None:
                raise _NeedsGraph
            if (stats := measure(gradient)) is not None:
                self._seen.left[step, slot] = stats
            self._hand_to(step.inputs[slot], gradient, stats)

    def _note_arrival(self, value: Value, gradient: Any, measured: Stats | None) -> None:
        if value.holder is not None:
            self._totals[value] = gradient
        if (stats := measured or self._meter.measure(gradient)) is not None:
            self._seen.arrived[value] = stats

    def _pass_small(self, step: Step, rule: Rule, operands: list[Array]) -> None:
        totals, measured = self._totals, self._measured
        result = step.outputs[0]
        if (gradient := totals.get(result) if result.holder else totals.pop(result, None)) is None:
            return
        if type(gradient) is not ndarray:
            gradient = gradient.numpy(force=True)
        self._seen.arrived[result] = arrived = measured[result] or _stats(gradient)
        for slot, value in enumerate(step.inputs):
            if value not in self._wanting:
                continue
            share = rule[slot](gradient, *operands)
            if share.shape != operands[slot + 1].shape:
                share = unbroadcast(share, operands[slot + 1].shape)
            self._seen.left[step, slot] = stats = arrived if share is gradient else _stats(share)
            if (total := totals.get(value)) is None:
                totals[value], measured[value] = share, stats
            elif type(total) is ndarray:  # which spares `_hand_to`'s detour through PyTorch
                totals[value], measured[value] = total + share, None
            else:
                self._hand_to(value, _tensor(share), stats)

    def _hand_to(self, value: Value, share: Any, stats: Stats | None) -> None:
        total = self._totals.get(value)
        self._totals[value], self._measured[value] = (
            (share, stats) if total is None else (_added(_tensor(total), share), None)
        )


def _stats(gradient: Array) -> Stats:
    return Stats(gradient.shape, norm_of(gradient), None, gradient).shrink()


def _added(first: Any, second: Any) -> Any:
    return second + first if first.is_sparse else first + second


def _tensor(gradient: Any) -> Any:
    return torch.from_numpy(gradient) if type(gradient) is ndarray else gradient
