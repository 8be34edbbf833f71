"""An op as a function that JAX can run again, and its derivatives, which are ops themselves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax

from gradviz.backends.jax import internals
from gradviz.backends.jax.remains import type_of

Slots = tuple[int, ...]


class Op:
    """Ops with equal keys share their compiled derivatives. One without a key runs Python, and is never compiled."""

    __slots__ = ("arguments", "key", "params", "run")

    def __init__(
        self,
        run: Callable[..., Sequence[Any]],
        key: Hashable = None,
        params: Mapping[str, Any] | None = None,
        arguments: int | None = None,
    ) -> None:
        self.run = run
        self.key = key
        self.params = params or {}
        # How many inputs it differentiates by, if not all: a custom rule's step also lists its function's results.
        self.arguments = arguments

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self.key == other.key

    def pull(
        self, inputs: Sequence[jax.Array], slots: Slots, cotangents: Sequence[jax.Array | None]
    ) -> list[jax.Array | None]:
        """Compute the gradient of each of these inputs, or None. `cotangents` has None for outputs that got none."""
        leaving: list[Any] = (_pull if self.key is None else _compiled_pull)(self, slots, inputs, cotangents)
        return leaving

    def push(
        self, inputs: Sequence[jax.Array], slots: Slots, tangents: Sequence[jax.Array], wanted: Slots
    ) -> list[jax.Array]:
        """Compute the tangents of the wanted outputs."""
        pushed: list[Any] = (_push if self.key is None else _compiled_push)(self, slots, wanted, inputs, tangents)
        return pushed

    def varying_outputs(self, inputs: Sequence[jax.Array], slots: Slots) -> list[bool] | None:
        """Say which outputs get a derivative from these inputs. None if unknown. Raises if there is no rule."""
        return None if self.key is None else _varying_outputs(self, slots, tuple(map(type_of, inputs)))

    def restricted(self, inputs: Sequence[jax.Array], slots: Slots, wanted: Slots) -> Callable[..., list[Any]]:
        """Give the wanted outputs as a function of these inputs alone."""

        def function(*chosen: jax.Array) -> list[Any]:
            arguments = list(inputs)
            for slot, argument in zip(slots, chosen, strict=True):
                arguments[slot] = argument
            outputs = self.run(*arguments)
            return [outputs[position] for position in wanted] if wanted else list(outputs)

        return function

    def reverse(self, count: int, slots: Slots, given: tuple[bool, ...]) -> Op:
        """Make `pull` an op on its `count` inputs and the given cotangents, so that it can be differentiated."""

        def run(*arguments: jax.Array) -> list[Any]:
            rest = iter(arguments[count:])
            leaving = _pull(self, slots, arguments[:count], [next(rest) if is_given else None for is_given in given])
            return [gradient for gradient in leaving if gradient is not None]

        return Op(run, self.key and ("reverse", self.key, slots, given))

    def forward(self, count: int, slots: Slots, wanted: Slots) -> Op:
        """Make `push` an op on its `count` inputs and their tangents."""
        key = self.key and ("forward", self.key, slots, wanted)
        return Op(lambda *arguments: _push(self, slots, wanted, arguments[:count], arguments[count:]), key)


def primitive_op(primitive: Any, params: Mapping[str, Any]) -> Op:
    def run(*inputs: jax.Array) -> Sequence[Any]:
        outputs = primitive.bind(*inputs, **params)
        return outputs if primitive.multiple_results else [outputs]

    key = (primitive, *params.items())
    try:
        hash(key)
    except TypeError:
        return Op(run, None, params)
    return Op(run, key, params)


def jit_op(params: Mapping[str, Any]) -> Op:
    """Make an op of a jitted call that donates nothing, since the log and the user still need their arrays."""
    kept = internals.without_donation(params)
    return Op(primitive_op(internals.JIT, kept).run, params["jaxpr"], kept)


def closed_op(closed: Any, args: Sequence[Any]) -> tuple[Op, list[Any]]:
    """Make an op of a jaxpr, and list its inputs, which include the arrays that it closes over."""
    count = len(closed.consts)
    run = jax.jit(lambda *inputs: internals.eval_jaxpr(closed.jaxpr, inputs[:count], *inputs[count:]))
    return Op(run), [*closed.consts, *args]


IDENTITY = Op(lambda *inputs: list(inputs), "identity")
SUM = Op(lambda first, second: [first + second], "sum")


def _pull(
    op: Op, slots: Slots, inputs: Sequence[jax.Array], cotangents: Sequence[jax.Array | None]
) -> list[jax.Array | None]:
    wanted = tuple(position for position, cotangent in enumerate(cotangents) if cotangent is not None)
    _, _, pullback = internals.linearized(op.restricted(inputs, slots, wanted), [inputs[slot] for slot in slots])
    return pullback([cotangents[position] for position in wanted])


def _push(
    op: Op, slots: Slots, wanted: Slots, inputs: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> list[jax.Array]:
    return list(jax.jvp(op.restricted(inputs, slots, wanted), [inputs[slot] for slot in slots], list(tangents))[1])


_compiled_pull = jax.jit(_pull, static_argnums=(0, 1))
_compiled_push = jax.jit(_push, static_argnums=(0, 1, 2))


@lru_cache(maxsize=4096)
def _varying_outputs(op: Op, slots: Slots, types: tuple[Any, ...]) -> list[bool]:
    varying: list[bool] = []

    def linearize(*inputs: jax.Array) -> None:
        varying.extend(internals.linearized(op.restricted(inputs, slots, ()), [inputs[slot] for slot in slots])[1])

    jax.eval_shape(linearize, *types)
    return varying
