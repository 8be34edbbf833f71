"""Following and putting back the mutable state of JAX programs: variables of Flax NNX and Keras, and references."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from gradviz.backends.jax import internals, libraries
from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.forward.ops import IDENTITY, Op
from gradviz.backends.keras.frozen_fit import count_idle_batches
from gradviz.record.cpython.imports import once_imported
from gradviz.record.cpython.patches import Patches
from gradviz.trace.roles import Role


class FirstValues(dict[int, tuple[Any, str, Any]]):
    """The value before the first write, of each variable (with its attribute) and reference, by id."""

    def watch(self, patches: Patches, counts: Callable[[], bool]) -> None:
        """Save each variable as it is assigned, while `counts` says that this is no tracing."""
        for module, slot in libraries.VARIABLE_SLOTS.items():
            patches.enter_context(once_imported(module, partial(self._watch_class, patches, module, slot, counts)))

    def save(self, holder: Any, slot: str = "") -> None:
        if id(holder) in self:
            return
        if slot:
            self[id(holder)] = (holder, slot, getattr(holder, slot))
            return
        with internals.unrecorded():
            self[id(holder)] = (holder, slot, holder[...])

    def go_back(self) -> None:
        with internals.unrecorded():
            for holder, slot, value in self.values():
                if slot:
                    object.__setattr__(holder, slot, value)
                else:
                    holder[...] = value

    def _watch_class(self, patches: Patches, module: str, slot: str, counts: Callable[[], bool]) -> None:
        def assign(original: Any, variable: Any, name: str, value: Any) -> None:
            if name == slot and counts() and getattr(variable, slot, None) is not None:
                self.save(variable, slot)
            original(variable, name, value)

        if module != "keras" or sys.modules[module].backend.backend() == "jax":
            patches.wrap(sys.modules[module].Variable, "__setattr__", assign)


class State:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.first_values = FirstValues()
        self._contents: dict[int, tuple[Any, Any]] = {}  # of the references, as arrays that the log knows

    def install(self, patches: Patches) -> None:
        patches.callback(self.first_values.go_back)
        patches.callback(self._contents.clear)
        patches.wrap(*internals.TRACE_IDENTITY, self._trace_identity)
        self.first_values.watch(patches, lambda: self._capture.levels() == [])
        patches.enter_context(once_imported("keras", partial(self._follow_keras, patches)))

    def paths(self) -> list[tuple[str, Any]]:
        """List the Keras variables' paths, with their first values. Keras hands JAX a plain list without names."""
        saved = ((getattr(holder, "path", None), value) for holder, _, value in self.first_values.values())
        return [(path, value) for path, value in saved if isinstance(path, str)]

    def is_about_references(self, primitive: Any, args: Sequence[Any]) -> bool:
        return internals.makes_or_ends_reference(primitive) or bool(args and isinstance(args[0], jax.Ref))

    def run_on_references(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> list[jax.Array]:
        """Record the op as a pure one from old contents to new, so that gradients pass through references."""
        capture = self._capture

        def bind(*inputs: jax.Array) -> list[Any]:
            outputs = primitive.bind(*inputs, **params)
            return list(outputs) if primitive.multiple_results else [outputs]

        def pure(contents: Any, *rest: Any) -> list[Any]:
            reference = jax.new_ref(contents)
            return [*bind(reference, *rest), jax.freeze(reference)]

        if not args or not isinstance(args[0], jax.Ref):
            with internals.unrecorded():
                made = bind(*args)
            if args:
                self._contents[id(made[0])] = (made[0], args[0])
            return made
        reference, *rest = args
        with internals.unrecorded():
            if id(reference) not in self._contents:
                self.first_values.save(reference)
                self._contents[id(reference)] = (reference, self.first_values[id(reference)][2])
            contents = self._contents[id(reference)][1]
            bind(*args)
        if internals.makes_or_ends_reference(primitive):  # freeze
            return capture.record(primitive.name, Role.MOVE, IDENTITY, [contents])
        *outputs, contents = capture.record(primitive.name, Role.MOVE, Op(pure), [contents, *rest])
        self._contents[id(reference)] = (reference, contents)
        capture.lineage.follow_reference(reference, capture.values[id(contents)].step)
        return outputs

    def _follow_keras(self, patches: Patches) -> None:
        """Tell the loop limit what it cannot see in the ops."""
        keras = sys.modules["keras"]
        run = self._capture.run

        def apply(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            run.loops.note_optimizer(optimizer)
            return original(optimizer, *args, **kwargs)

        if keras.backend.backend() == "jax":
            patches.wrap(keras.optimizers.Optimizer, "stateless_apply", apply)
            count_idle_batches(patches, keras, run)

    def _trace_identity(self, original: Any, state: Any, identity: object) -> None:
        """Make the recording pass for no trace, since NNX lets a variable change only under the one that made it."""
        is_ours = identity is internals.identity_of(self._capture.trace)
        original(state, internals.identity_of(internals.EVAL_TRACE) if is_ours else identity)
