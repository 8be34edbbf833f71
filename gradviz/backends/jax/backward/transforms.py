"""Observing the code's own `jax.grad`, `vjp` and `jvp`: the function is recorded, then differentiated op by op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradviz.backends.jax import internals, libraries
from gradviz.backends.jax.arrays import as_array, read
from gradviz.backends.jax.backward.differentiation import Activity, Sweeper
from gradviz.backends.jax.backward.pullbacks import Pullback, is_plain
from gradviz.backends.jax.backward.zero_derivatives import flat_steps
from gradviz.backends.jax.forward.batching import (
    is_mapped_by_all,
    lifted,
    lowered,
    rebatched,
    unbatched,
    unmapped_if_uniform,
)
from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.forward.lineage import Parameter
from gradviz.backends.jax.forward.ops import IDENTITY, Op
from gradviz.backends.jax.forward.residuals import Held
from gradviz.backends.jax.log_types import JaxHolder, JaxPass, JaxStep, JaxValue
from gradviz.backends.jax.measure import any_may_vary, carries_gradient, direction_like, is_array, shape_of
from gradviz.backends.jax.remains import as_held
from gradviz.backends.jax.trees import source_leaves
from gradviz.record.cpython.patches import Patches
from gradviz.record.log import OWN_TAPE, Holder, PassRecord
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack

tree = jax.tree_util
_NEEDS_A_VALUE = (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError)


@dataclass(slots=True)
class Differentiated:
    """One run of a function that the code differentiates."""

    stack: Stack
    tape: int
    levels: list[Any]  # the vmaps around it
    sources: list[JaxHolder]
    parameters: list[Parameter]
    batched: list[JaxValue]  # the sources with one axis for each vmap: each example has a gradient of its own
    steps: list[JaxStep]
    roots: list[JaxValue]
    end: int  # the log's length when the function returned
    names: dict[str, object]  # the user's local names at the first call from each place
    activity: Activity
    residuals: Held  # of a forward-mode pass, which is drawn after the run. A pullback holds its own.


class Transforms:
    def __init__(self, capture: Capture, sweeper: Sweeper, on_pass: Callable[[], None]) -> None:
        self._capture = capture
        self._sweeper = sweeper
        self._on_pass = on_pass  # called once the sources of an outermost pass are known
        self._tapes = count(OWN_TAPE + 1)
        self._places: set[Stack] = set()
        self._refusal: TypeError | None = None
        self.runs: dict[JaxPass, Differentiated] = {}
        self.jacobians: list[JaxPass] = []  # reported only if the code has no other pass, and no loss
        self.left_to_jax = 0  # how many differentiations JAX ran itself

    def install(self, patches: Patches) -> None:
        internals.wrap_body(patches, "vjp", self._vjp, self._capture.run.rehearsal.on_pass_elsewhere)
        patches.wrap(*internals.JVP, self._jvp)
        patches.wrap(*internals.CHECK_SOURCE, self._check_source)
        patches.wrap(*internals.MAY_VARY, lambda original, array: original(array) or self._may_vary(array))

    def _may_vary(self, constant: object) -> bool:
        """Tell `closure_convert`, as in `odeint`, that a constant may be differentiated, so that it is an argument."""
        return self._capture.levels() is not None and any_may_vary([constant])

    def _check_source(self, original: Any, holomorphic: bool, allow_int: bool, leaf: Any) -> None:
        """Hold back `grad`'s refusal of integers until the function has run, so that the graph shows their path."""
        try:
            original(holomorphic, allow_int, leaf)
        except TypeError as error:
            if holomorphic or self._capture.levels() != [] or not is_array(as_array(leaf)):
                raise
            self._refusal = error

    def _observable_levels(self, primals: Any) -> list[Any] | None:
        """List the vmaps around a differentiation. None under any other transformation, where JAX must run it."""
        levels = self._capture.levels()
        if levels is None:
            return None
        leaves = (unbatched(as_array(leaf), levels) for leaf in tree.tree_leaves(primals))
        is_plain = all(isinstance(leaf, jax.Array) and not isinstance(leaf, internals.Tracer) for leaf in leaves)
        if is_plain and all(map(internals.is_vmap, levels)):
            return levels
        self._note_unseen()
        return None

    def _note_unseen(self) -> None:
        self.left_to_jax += 1
        self._capture.has_unseen_gradients |= not self._capture.is_differentiating

    def _vjp(self, original: Any, function: Any, *primals: Any, has_aux: bool = False, **options: Any) -> Any:
        levels = self._observable_levels(primals) if callable(function) else None
        if levels is not None and not is_plain(options):
            self._note_unseen()
            levels = None
        if levels is None:
            return original(function, *primals, has_aux=has_aux, **options)
        try:
            run, output, aux = self._run(function, primals, has_aux, levels, forward_mode=False)
        except _NEEDS_A_VALUE:
            if not levels:
                raise
            self._note_unseen()  # observing maps the parameters too, which the code may have read as numbers
            return original(function, *primals, has_aux=has_aux)
        residuals, run.residuals = run.residuals, {}
        if (scale := libraries.dynamic_loss_scale(function)) is not None and not levels:
            (scaled,) = run.roots
            self._capture.log.scaled_losses[scaled] = (scaled.step.inputs[-1], float(read(scale)))

        def pullback(_: Held, cotangent: Any) -> Any:
            """It is bound to the residuals only so that they live as long as it does."""
            seeds = [as_array(leaf) for leaf in tree.tree_leaves(cotangent)]
            fits = [jax.typeof(x).shape for x in seeds] == [jax.typeof(x).shape for x in tree.tree_leaves(output)]
            if self._capture.levels() != levels or not fits:  # jacrev maps it; for a misfit JAX has its own error
                if levels:
                    self._note_unseen()
                elif self._capture.levels():
                    self._as_jacobian(lambda: self._backward(run, self._record(run, _directions(output))))
                with self._capture.on_tape(next(self._tapes)):
                    return original(function, *primals, has_aux=has_aux)[1](cotangent)
            record = self._record(run, [lowered(seed, levels) if carries_gradient(seed) else None for seed in seeds])
            return tree.tree_unflatten(tree.tree_structure(primals), self._backward(run, record))

        def attribute(name: str) -> Any:
            self._note_unseen()
            with self._capture.on_tape(next(self._tapes)):
                return getattr(original(function, *primals, has_aux=has_aux)[1], name)

        return (output, Pullback(tree.Partial(partial(pullback, residuals)), tree.Partial(attribute)), *aux)

    def _jvp(self, original: Any, function: Any, primals: Any, tangents: Any, has_aux: bool = False) -> Any:
        fits = isinstance(primals, tuple | list) and tree.tree_structure(primals) == tree.tree_structure(tangents)
        levels = self._observable_levels(primals) if fits and callable(function) else None
        if levels is None:
            return original(function, primals, tangents, has_aux)
        original(lambda *_: None, primals, tangents)  # for JAX's checks of shapes and dtypes
        # Observing maps the output along every vmap, and jacfwd insists that its own maps the tangents alone.
        if not is_mapped_by_all(tree.tree_leaves(primals), levels):
            if len(levels) == 1 and internals.behind_argnums(function):  # jacfwd
                self._as_jacobian(lambda: self._jvp(original, function, primals, _tangents(primals), has_aux))
            else:
                self._note_unseen()
            with self._capture.on_tape(next(self._tapes)):
                output, derivatives, *aux = original(function, primals, tangents, has_aux)
            if internals.behind_argnums(function) and _is_constant(derivatives, levels[0]):
                derivatives = self._explained_zeros(derivatives, function, primals, has_aux, levels[0])
            return (output, derivatives, *aux)
        run, output, aux = self._run(function, tuple(primals), has_aux, levels, forward_mode=True)
        given = zip(run.batched, map(as_array, tree.tree_leaves(tangents)), strict=True)
        known = {value: lowered(tangent, levels) for value, tangent in given if value in run.activity.values}
        record = self._record(run, None)
        record.forward_mode = True
        with internals.unrecorded():
            if not run.activity.raised:
                self._sweeper.forward(run.steps, run.activity, record, known)
        record.gradients.raised = run.activity.raised
        results = self._results(run, record, run.roots, known)
        return (output, tree.tree_unflatten(tree.tree_structure(output), results), *aux)

    def _explained_zeros(self, zeros: Any, function: Any, primals: Any, has_aux: bool, level: Any) -> Any:
        """Add the zeros of an observed pass to those of `jacfwd`, which have no history that leads to their cause."""
        with internals.under_parent_of(level):
            output, pullback, *_ = jax.vjp(function, *primals, has_aux=has_aux)
            gradients = tree.tree_leaves(pullback(tree.tree_map(jnp.ones_like, output)))
            total = sum(jnp.sum(each) for each in gradients)
            return tree.tree_map(lambda leaf: leaf + jnp.astype(total, leaf.dtype), zeros)

    def _as_jacobian(self, differentiate: Callable[[], object]) -> None:
        """Observe one pass in a random direction, to stand for the passes in all directions that JAX runs itself."""
        capture = self._capture
        self.left_to_jax += 1
        if not capture.is_differentiating:
            with internals.under_trace(capture.trace):
                differentiate()
            self.jacobians.append(capture.log.passes.pop())
            self.jacobians[-1].projected = True

    def _run(
        self, function: Callable[..., Any], primals: Sequence[Any], has_aux: bool, levels: list[Any], forward_mode: bool
    ) -> tuple[Differentiated, Any, tuple[Any, ...]]:
        capture = self._capture
        refusal, self._refusal = self._refusal, None
        stack = capture.places.stack()
        names = capture.run.stacks.user_locals()
        tape = next(self._tapes)
        if not capture.is_differentiating:
            capture.run.note_pass()
        sources, parameters, arguments = self._sources(function, primals, levels, stack, names)
        if not capture.is_differentiating:
            self._on_pass()
        start = len(capture.log.steps)
        with capture.residuals.collecting(start) as residuals, capture.on_tape(tape):
            batched = [lowered(argument, levels) for argument in arguments]
            inputs = [lifted(array, levels) for array in batched]
            output = function(*tree.tree_unflatten(tree.tree_structure(primals), inputs))
            if has_aux and not (isinstance(output, list | tuple) and len(output) == 2):
                raise TypeError(f"expected function with aux output to return a two-element tuple, but got {output!r}")
            output, *aux = output if has_aux else (output,)
            output = tree.tree_map(as_array, output)
            roots = [capture.value_of(lowered(leaf, levels), stack) for leaf in tree.tree_leaves(output)]
            capture.residuals.note_use([*roots, *(holder.versions[0] for holder in sources)])
        steps = capture.log.steps[start:]
        # NNX hands a model's state back beside the loss, and an outer vmap may insist that it is still not mapped.
        as_given = dict(zip(map(id, inputs), arguments, strict=True))
        aux = tree.tree_map(lambda leaf: as_given.get(id(leaf), leaf), aux) if levels else aux
        if levels and not (capture.is_differentiating or is_mapped_by_all(arguments, levels)):
            aux = tree.tree_map(partial(unmapped_if_uniform, levels=levels), aux)
        with internals.unrecorded():
            activity = self._sweeper.activity(steps, (holder.versions[0] for holder in sources), forward_mode)
        if refusal:
            activity.refused.insert(0, (refusal, sources[0].versions[0].step))
        values = [capture.values[id(array)] for array in batched]
        for parameter, value in zip(parameters, values, strict=True):
            parameter.gradient_shape = shape_of(value.live) if levels else ()
        end = len(capture.log.steps)
        names = {} if stack in self._places else names  # they would hold the arrays of every round of a loop
        self._places.add(stack)
        run = Differentiated(
            stack, tape, levels, sources, parameters, values, steps, roots, end, names, activity, residuals
        )
        return run, output, tuple(aux)

    def _sources(
        self, function: Any, primals: Sequence[Any], levels: list[Any], stack: Stack, names: dict[str, object]
    ) -> tuple[list[JaxHolder], list[Parameter], list[Any]]:
        """Give each leaf an array of its own, since a use of the original through a closure is not differentiated."""
        capture = self._capture
        taken: set[Parameter] = set()
        holders, parameters, arguments = [], [], []
        for whole, path, leaf in source_leaves(function, primals, names):
            leaf = as_array(leaf)
            step = capture.add("argument", Role.MOVE, [unbatched(leaf, levels)])
            step.call = IDENTITY
            parameter = capture.lineage.parameter_at(stack, step.inputs[0], path, whole, taken)
            array = capture.produce(step, [as_held(step.inputs[0].live)])[0]
            source = step.outputs[0]
            source.derived = True
            source.holder = Holder(array, False, [source], is_source=True)
            capture.log.holders.append(source.holder)
            capture.lineage.versions[source] = (parameter,)
            parameter.add_source(source.holder)
            holders.append(source.holder)
            parameters.append(parameter)
            arguments.append(rebatched(leaf, array, levels))
        return holders, parameters, arguments

    def _record(self, run: Differentiated, seeds: list[jax.Array | None] | None) -> JaxPass:
        record = PassRecord(run.roots, run.sources, run.stack, run.tape, run.end, seeds, names=run.names)
        self._capture.log.passes.append(record)
        self.runs[record] = run
        for parameter, source in zip(run.parameters, run.sources, strict=True):
            parameter.last_pass, parameter.source = record, source
            parameter.origin = source.versions[0].step.inputs[0]
        return record

    def _backward(self, run: Differentiated, record: JaxPass) -> list[Any]:
        activity = run.activity
        with internals.unrecorded():
            skip = [raised.step for raised in activity.raised]
            record.gradients, totals = self._sweeper.backward(
                run.steps, activity.values, record, as_steps=True, skip=skip, wanted=set(run.batched)
            )
        record.gradients.raised[:0] = activity.raised
        return self._results(run, record, run.batched, totals)

    def _results(
        self, run: Differentiated, record: JaxPass, of: list[JaxValue], known: dict[JaxValue, jax.Array]
    ) -> list[jax.Array]:
        """Give the derivatives to the code, or raise as JAX would, so that it never applies an incomplete gradient."""
        capture = self._capture
        capture.keeper.recall.forget()
        if not capture.is_differentiating:
            with internals.unrecorded():
                capture.keeper.after_pass(record)
        if run.activity.refused:
            raise run.activity.refused[0][0]
        if record.gradients.raised:
            raise record.gradients.raised[0].error
        results = []
        flat = {} if all(value in known for value in of) else flat_steps(record, run.steps, run.activity.values)
        for value in of:
            if not carries_gradient(value.live):
                record.results.append(None)
                results.append(np.zeros(value.live.shape[len(run.levels) :], jax.dtypes.float0))
                continue
            derivative = known[value] if value in known else self._zeros(value, flat.get(value), record)
            step = capture.add("Gradient", Role.MOVE, [derivative])
            step.call = IDENTITY
            step.during = record
            results.append(lifted(capture.produce(step, [derivative])[0], run.levels))
            record.results.append(step.outputs[0])
            capture.lineage.from_gradients.add(step.outputs[0])
        return results

    def _zeros(self, like: JaxValue, flat: JaxStep | None, record: JaxPass) -> jax.Array:
        """Make zeros as the derivative of the step to blame, so that a loss made of them leads back to that step."""
        with internals.unrecorded():
            self._capture.keeper.recall.bring_back([like])
            zeros = jnp.zeros_like(like.live)
        if flat is None:
            return zeros
        op = Op(lambda *_: [jnp.zeros(like.live.shape, like.live.dtype)])
        return self._capture.add_derivative(f"{flat.op}_vjp", op, record.roots, [zeros], flat, record)[0]


def _is_constant(derivatives: Any, level: Any) -> bool:
    """Say whether what `jacfwd` finds is the same in all the directions that it maps, which only zeros are."""
    leaves = tree.tree_leaves(derivatives)
    return bool(leaves) and all(map(carries_gradient, leaves)) and not is_mapped_by_all(leaves, [level])


def _directions(pytree: Any) -> list[Any]:
    return [direction_like(as_array(leaf)) for leaf in tree.tree_leaves(pytree)]


def _tangents(primals: Any) -> Any:
    pairs = zip(tree.tree_leaves(primals), _directions(primals), strict=True)
    tangents = [np.zeros(np.shape(primal), jax.dtypes.float0) if along is None else along for primal, along in pairs]
    return tree.tree_unflatten(tree.tree_structure(primals), tangents)
