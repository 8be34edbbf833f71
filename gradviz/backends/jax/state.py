"""The mutable state that JAX programs have: Flax NNX variables and JAX's references. A check puts it back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from gradviz.backends.imports import once_imported
from gradviz.backends.jax import internals
from gradviz.backends.jax.capture import Capture
from gradviz.backends.jax.ops import IDENTITY, Op
from gradviz.backends.patches import Patches
from gradviz.trace.roles import Role

Moment = dict[int, tuple[Any, Any]]  # by id: a variable or reference, and its value


class State:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.first_values: Moment = {}  # of all that the run wrote to
        self._contents: Moment = {}  # of the references, as arrays that the log knows

    def install(self, patches: Patches) -> None:
        patches.callback(lambda: go_back_to(self.first_values))
        patches.callback(self._contents.clear)
        patches.wrap(*internals.TRACE_IDENTITY, self._trace_identity)
        patches.enter_context(
            once_imported(internals.NNX, lambda: patches.wrap(internals.nnx_variable(), "__setattr__", self._assign))
        )

    def save(self, holder: Any) -> None:
        if id(holder) not in self.first_values:
            with internals.unrecorded():
                value = holder[...] if isinstance(holder, jax.Ref) else getattr(holder, internals.NNX_VALUE)
            self.first_values[id(holder)] = (holder, value)

    def is_about_references(self, primitive: Any, args: Sequence[Any]) -> bool:
        return bool(primitive.ref_primitive or (args and isinstance(args[0], jax.Ref)))

    def run_on_references(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
        """Recorded as a pure op from the old contents to the new, so that gradients pass through references too."""
        capture = self._capture

        def bind(*inputs: Any) -> list[Any]:
            outputs = primitive.bind(*inputs, **params)
            return list(outputs) if primitive.multiple_results else [outputs]

        def pure(contents: Any, *rest: Any) -> list[Any]:
            reference = jax.new_ref(contents)
            return [*bind(reference, *rest), jax.freeze(reference)]

        if not args or not isinstance(args[0], jax.Ref):
            with internals.unrecorded():
                made = bind(*args)
            self._contents.update({id(made[0]): (made[0], arg) for arg in args[:1]})
            return made
        reference, *rest = args
        with internals.unrecorded():
            if id(reference) not in self._contents:
                self.save(reference)
                self._contents[id(reference)] = self.first_values[id(reference)]
            contents = self._contents[id(reference)][1]
            bind(*args)
        if primitive.ref_primitive:  # freeze
            return capture.record(primitive.name, Role.MOVE, IDENTITY, [contents])
        *outputs, contents = capture.record(primitive.name, Role.MOVE, Op(pure), [contents, *rest])
        self._contents[id(reference)] = (reference, contents)
        return outputs

    def _trace_identity(self, original: Any, state: Any, identity: object) -> None:
        """NNX lets a variable change only under the trace that made it, and ours must pass for none at all."""
        is_ours = identity is internals.identity_of(self._capture.trace)
        original(state, internals.identity_of(internals.EVAL_TRACE) if is_ours else identity)

    def _assign(self, original: Any, variable: Any, name: str, value: Any) -> None:
        if name == internals.NNX_VALUE and self._capture.levels() == [] and hasattr(variable, name):
            self.save(variable)
        original(variable, name, value)


def go_back_to(moment: Moment) -> None:
    with internals.unrecorded():
        for holder, value in moment.values():
            if isinstance(holder, jax.Ref):
                holder[...] = value
            else:
                object.__setattr__(holder, internals.NNX_VALUE, value)
