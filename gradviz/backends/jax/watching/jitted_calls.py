"""Watching a call of a jitted function without changing a bit of its results.

Any tap changes how XLA fuses ops, and so how they round. The call therefore runs the user's own trace, and is judged by
its results. A tapped copy runs beside it the first time, on sampled steps, and when the results are suspect.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np

from gradviz.backends.jax import internals, libraries
from gradviz.backends.jax.measure import carries_gradient, shape_of
from gradviz.backends.jax.trees import leaves_by_path
from gradviz.backends.jax.watching import contexts
from gradviz.backends.jax.watching.hidden_losses import HiddenLoss
from gradviz.backends.jax.watching.labels import Accumulates, Places
from gradviz.backends.jax.watching.outlet import below
from gradviz.backends.jax.watching.programs import Program, compute_the_same, constants_of, program_of
from gradviz.backends.jax.watching.readings import Evidence
from gradviz.backends.jax.watching.successors import Pair, optimizer_state
from gradviz.backends.jax.watching.tapped_functions import JitCall, TappedFunctions
from gradviz.backends.jax.watching.weights import Update, Weights, is_any_spoilt
from gradviz.record.readings import Reading

tree = jax.tree_util


@dataclass(frozen=True, slots=True)
class _Ran:
    """A call that has returned, with the leaves that went into its jaxpr and came out."""

    call: JitCall
    tapped: TappedFunctions
    program: Program
    jaxpr: Any
    inputs: Sequence[Any]
    result: Any
    outputs: Sequence[Any]

    def arrays(self, pairs: Sequence[Pair]) -> list[Update]:
        """Give the arrays at these positions, before and after the call. Under `vmap` or `jvp` there are none."""
        both = ((self.inputs[old], self.outputs[new]) for old, new in pairs)
        return [(old, new) for old, new in both if not isinstance(new, internals.Tracer)]


class JittedCalls:
    """The calls of jitted functions that one guard meets. `before_writing` keeps a reference's contents."""

    def __init__(self, weights: Weights, before_writing: Callable[[Any], None]) -> None:
        self._weights = weights
        self._before_writing = before_writing
        self._programs: WeakSet[Program] = WeakSet()

    def expect_a_fix(self) -> None:
        """Have each function that has run here compared with its code at its next call."""
        for program in self._programs:
            program.may_be_stale = True

    def run(
        self, call: JitCall, tapped: TappedFunctions, evidence: Evidence, is_differentiated: bool
    ) -> tuple[Any, list[Update]]:
        """Make a call from code that is not being staged. Gives its result, and the weights that it has updated."""
        program = None
        with suppress(Exception):
            program, jaxpr, inputs = self._stage(call)
        if program is None:  # the taps tell whether it is the backward pass that raises
            return tapped.call(call, is_differentiated)[0], []
        if program.has_effects and program.takes_gradient:
            result, program.passes = tapped.call(call, (is_differentiated, program))
        else:
            with contexts.as_unwatched():
                result = call.as_written()(*call.args, **call.kwargs)
        if is_differentiated:
            if program.has_matrices and evidence.reading.is_sampled and not program.has_effects:
                tapped.beside(call, (True, program))
            return result, []
        ran = _Ran(call, tapped, program, jaxpr, inputs, result, tree.tree_leaves(result))
        return result, self._judge(ran, evidence)

    def _stage(self, call: JitCall) -> tuple[Program, Any, Sequence[Any]]:
        """Find the user's own jaxpr for the call, and its inputs. Code that was fixed after a bad step is traced anew.

        Also keep what it will overwrite in references.
        """
        with contexts.as_unwatched():
            staged, inputs = internals.staged(*call)
        program = program_of(staged)
        if program.may_be_stale:
            with contexts.afresh():
                fresh, _ = internals.staged(*call)
            program.may_be_stale = False
            if not compute_the_same(staged, fresh):
                jax.clear_caches()  # the fix may lie in any function inside it
                return self._stage(call)
        self._programs.add(program)
        if program.has_effects:
            for each in (*inputs, *constants_of(staged)):
                if isinstance(each, jax.Ref):
                    self._before_writing(each)
        return program, staged.jaxpr, inputs

    def _judge(self, ran: _Ran, evidence: Evidence) -> list[Update]:
        """Bring the reading up to date with a call, and give the weights that it has updated."""
        program, reading = ran.program, evidence.reading
        if not (program.takes_gradient or program.has_matrices or ran.arrays(self._updated(ran))):
            return []
        hidden = program.hidden_loss
        if hidden is not None and not (hidden.totals or reading.is_sampled):
            ran.tapped.beside(ran.call, hidden, reads_only_losses=True)
        evidence.read()
        is_due = reading.is_sampled or reading.bad_gradient or reading.bad_loss
        has_copied = program.passes is None or (program.is_tapped and is_due)
        if has_copied:
            self._run_copy(ran, evidence)
        self._note_passes(ran, evidence, has_copied)
        updates = ran.arrays(self._updated(ran))
        if not (program.passes or updates):
            return []
        nonfinite, has_skipped = self._glance(ran, updates)
        is_suspect = has_skipped or not nonfinite <= program.excused
        if is_suspect and program.is_tapped and not has_copied:
            self._run_copy(ran, evidence)
        if updates and (is_suspect or reading.is_sampled):
            self._weights.judge(updates, reading)
        if not (nonfinite <= program.excused or reading.bad_loss or reading.bad_gradient or reading.bad_weight):
            self._judge_other_results(ran, nonfinite, reading)
        return updates

    def _judge_other_results(self, ran: _Ran, nonfinite: set[int], reading: Reading) -> None:
        """Judge a NaN or Inf in no loss, gradient or weight: in the optimizer's state it is a fault, else not."""
        updated = self._updated(ran)
        reading.bad_state |= is_any_spoilt(ran.arrays(optimizer_state(ran.jaxpr, updated)))
        if not reading.bad_state:
            ran.program.excuse(nonfinite.difference(new for _, new in updated))

    def _run_copy(self, ran: _Ran, evidence: Evidence) -> None:
        """Run the tapped copy on the same arguments, and learn from it what the program does."""
        program = ran.program
        if program.has_effects:
            return
        evidence.read()
        count = evidence.chances_to_skip
        passes, program.is_tapped = ran.tapped.beside(ran.call, (False, program))
        if program.passes is None:
            program.passes = tuple(_completed(places, ran) for places in passes)
            if any(places.loss is None for places in passes):
                program.hidden_loss = HiddenLoss(ran.call, ran.tapped)
            paths = (path for path, _ in leaves_by_path(ran.result))
            program.mini_steps = [at for at, path in enumerate(paths) if path.endswith(libraries.MINI_STEP)]
        evidence.read()
        program.may_skip |= evidence.chances_to_skip > count

    def _note_passes(self, ran: _Ran, evidence: Evidence, has_copied: bool) -> None:
        """Tell what the results show without any tap: the passes with their weights and losses, and an accumulation."""
        for places in ran.program.passes or ():
            ran.tapped.outlet.note(places.origin(ran.call.leaves(), ran.outputs))
        for position in ran.program.mini_steps:
            ran.tapped.outlet.send(Accumulates(), ran.outputs[position])
        evidence.read()
        hidden, passes, reading = ran.program.hidden_loss, ran.program.passes, evidence.reading
        if hidden is not None and hidden.totals and passes and not evidence.is_by_inputs(passes[-1].label):
            reading.loss = hidden.estimate(ran.inputs, ran.outputs, reading.loss if has_copied else None)

    def _updated(self, ran: _Ran) -> list[Pair]:
        """Give the position of each weight among the inputs, with that of its new version among the outputs."""
        return [(old, new) for old, new in ran.program.successors if ran.inputs[old] in self._weights]

    def _glance(self, ran: _Ran, updates: Sequence[Update]) -> tuple[set[int], bool]:
        """Find the results that have NaN or Inf, and whether an update that was due has been skipped."""
        levels = internals.eager_levels(internals.EVAL_TRACE) or []
        floats = {at: below(leaf, levels) for at, leaf in enumerate(ran.outputs) if carries_gradient(leaf)}
        counts = (ran.outputs[at] for at in ran.program.mini_steps)
        is_due = updates and ran.program.may_skip and not any(map(np.any, counts))
        with internals.unrecorded():
            are_bad, has_moved = jax.device_get(_compiled_flags(list(floats.values()), updates if is_due else []))
        return {at for at, is_bad in zip(floats, are_bad, strict=True) if is_bad}, not has_moved.all()


def _flags(arrays: Sequence[jax.Array], updates: Sequence[Update]) -> tuple[jax.Array, jax.Array]:
    """Say for each array whether it has NaN or Inf, and for each update whether it moves its weight."""
    are_bad = [jnp.isnan(jnp.sum(array * 0)) for array in arrays]  # twice as fast as `isfinite`
    has_moved = [jnp.any(jnp.array([jnp.any(old != new) for old, new in updates]))] if updates else []
    return jnp.array(are_bad, bool), jnp.array(has_moved, bool)


_compiled_flags = jax.jit(_flags)


def _completed(places: Places, ran: _Ran) -> Places:
    """Find by their order and shapes the weights of a pass that got them through a cast, a loop or a `pmap`."""
    if any(position is not None for position in places.weights):
        return places
    updated = {id(ran.inputs[old]) for old, _ in ran.program.successors}
    leaves = ((at, shape_of(leaf)) for at, leaf in enumerate(ran.call.leaves()) if id(leaf) in updated)
    found = tuple(
        next((at for at, whole in leaves if whole[len(whole) - len(shape) :] == shape), None)
        for _, _, shape in places.label.sources
    )
    return places if None in found else replace(places, weights=found)
