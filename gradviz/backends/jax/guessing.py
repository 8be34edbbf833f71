"""Finding the parameters of a loss for which no `wrt` was given, by what the loss read and never by a name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.log_types import JaxValue
from gradviz.backends.jax.measure import carries_gradient, is_array, shape_of
from gradviz.backends.jax.remains import as_held
from gradviz.backends.jax.trees import Leaves, parameter_leaves
from gradviz.record.log import ancestry


class Candidate(NamedTuple):
    """A pytree or a bare array that may hold the parameters."""

    name: str
    leaves: Leaves

    @property
    def is_pytree(self) -> bool:
        return any(path for path, _ in self.leaves)


class Guess(NamedTuple):
    leaves: Leaves
    tied: Sequence[str] = ()  # if there are no leaves: the names among which the user must choose


def guess_parameters(
    capture: Capture,
    loss: JaxValue | None,
    first_argument: Candidate | None,
    namespaces: Sequence[Mapping[str, object]],
) -> Guess:
    """Take the first of: a pytree as a first argument, the models that were called, and a bare first argument.

    A bare array comes late, since it is a batch if anything else holds weights. Where the checked function has no
    arguments, those of the functions around the loss count, and so do the globals that it read.
    """
    if loss is None:
        return Guess(first_argument.leaves if first_argument else [])
    feeding = set(ancestry([loss]))

    def first_usable(*candidates: Candidate) -> Leaves:
        for candidate in candidates:
            # jax.grad refuses integers. One that the loss does not use is a counter, and no mistake.
            kept = [(p, x) for p, x in candidate.leaves if carries_gradient(x) or capture.values.get(id(x)) in feeding]
            is_read = any(id(x) in capture.values for _, x in kept) and any(carries_gradient(x) for _, x in kept)
            if is_read or (kept and candidate is first_argument):
                return [(path or candidate.name, leaf) for path, leaf in kept]
        return []

    around = (capture.first_arguments or {}).get(loss.step.stack, [])
    arguments = [first_argument] if first_argument else [Candidate(name, _arrays_in(each)) for name, each in around]
    pytrees = [argument for argument in arguments if argument.is_pytree]
    if leaves := first_usable(*pytrees, _called_models(capture)):
        return Guess(leaves)
    if first_argument and (leaves := first_usable(first_argument)):
        return Guess(leaves)
    read = _globals_read(capture, namespaces)
    models = [each for each in read if each.is_pytree and not _is_batch(each.leaves)]
    if len(models) == 1:
        return Guess(first_usable(*models))
    if not models and (leaves := first_usable(*arguments)):
        return Guess(leaves)
    if len(read) == 1 and not capture.log.passes:  # beside the code's own pass, a lone array is its data
        return Guess(first_usable(*read))
    return Guess([], [each.name for each in models or read])


def _called_models(capture: Capture) -> Candidate:
    """Gather the arrays of the outermost modules that ran, each behind its class's name if there are several."""
    models = [Candidate(type(each).__name__, _arrays_in(each)) for each in capture.places.outermost_modules.values()]
    models = [model for model in models if model.leaves]
    if len(models) == 1:
        return models[0]
    return Candidate("", [(f"{name}/{path}", leaf) for name, leaves in models for path, leaf in leaves])


def _globals_read(capture: Capture, namespaces: Sequence[Mapping[str, object]]) -> list[Candidate]:
    """List the named floats that an op read, less those that are part of another, or were computed from another."""
    inputs = {id(as_held(value.live)): value for step in capture.log.steps for value in step.inputs}
    found: list[tuple[Candidate, set[JaxValue]]] = []
    for names in namespaces:
        for name, thing in names.items():
            # IPython keeps each cell's result under `Out` and under names such as `_3`.
            if not isinstance(name, str) or name == "Out" or not name.strip("_0123456789"):
                continue
            if any(id(leaf) in inputs and is_array(leaf) for leaf in _leaves_of(thing)):
                leaves = _arrays_in(thing)
                if values := {inputs[id(x)] for _, x in leaves if id(x) in inputs and carries_gradient(x)}:
                    found.append((Candidate(name, leaves), values))
    found.sort(key=lambda pair: (-len(pair[1]), not pair[0].is_pytree))
    outermost: list[Candidate] = []
    named: set[JaxValue] = set().union(*(values for _, values in found))
    taken: set[JaxValue] = set()
    for candidate, values in found:
        if not values <= taken and (named - values).isdisjoint(ancestry(values)):
            outermost.append(candidate)
            taken |= values
    return outermost


def _is_batch(leaves: Leaves) -> bool:
    """Say whether they look like inputs and their targets: equally many rows, a number that no other axis has."""
    shapes = [shape_of(leaf) for _, leaf in leaves]
    rows = {shape[:1] for shape in shapes}
    columns = {(length,) for shape in shapes for length in shape[1:]}
    return len(shapes) > 1 and len(rows) == 1 and bool(columns) and rows.isdisjoint(columns)


def _leaves_of(thing: object) -> list[object]:
    try:
        return list(jax.tree.leaves(thing, is_leaf=lambda node: isinstance(node, Iterator)))  # else JAX warns
    except (TypeError, ValueError):  # no pytree after all
        return []


def _arrays_in(thing: object) -> Leaves:
    try:
        return [(path, leaf) for path, leaf in parameter_leaves(thing) if is_array(leaf)]
    except (TypeError, ValueError):  # no pytree after all
        return []
