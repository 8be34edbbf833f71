"""Compiled calls. The user's jitted functions run as Python, and are kept as JAX staged them, for comparison."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from gradviz.backends.jax import internals
from gradviz.backends.jax.arrays import as_arrays
from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.forward.ops import Op, closed_op, jit_op, primitive_op
from gradviz.backends.jax.log_types import JaxValue
from gradviz.backends.jax.measure import any_may_vary
from gradviz.backends.jax.remains import as_held
from gradviz.backends.jax.vocabulary import plain_name, role_of
from gradviz.record.cpython.patches import Patches
from gradviz.record.log import Raised
from gradviz.record.rehearsal.state import HostRandomness
from gradviz.trace.model import FailureKind
from gradviz.trace.source import Stack


@dataclass(slots=True)
class CompiledCall:
    name: str
    stack: Stack
    op: Op
    inputs: list[JaxValue]
    tapes: frozenset[int]  # of the differentiations around it
    start: int  # in the log
    obstacle: str  # why it cannot be run again, if so
    arrays: Sequence[jax.Array]  # of the inputs, which the log may let go
    end: int = 0
    outputs: list[JaxValue | None] = field(default_factory=list)


class Calls:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._seen: set[object] = set()
        self._depth = 0
        self._opened: list[tuple[int, Any]] = []  # the running jitted functions: where each began, and its arguments
        self.compiled: list[CompiledCall] = []  # the first outermost call at each place
        self.tracing_error: Exception | None = None

    def install(self, patches: Patches) -> None:
        internals.intercept_jit(patches, self._trace_jit)
        internals.pmap_as_vmap(patches, self._runs_pmap_as_vmap)
        patches.wrap(*internals.SOFTMAX, self._softmax)
        internals.wrap_body(patches, "fori_loop", self._fori_loop)

    @contextmanager
    def compiled_primitive(
        self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any], jaxprs: Sequence[Any]
    ) -> Iterator[list[Any]]:
        """Keep a `scan`, `while` or `cond` for the comparison. The block puts its outputs into the list."""
        stack = self._capture.places.stack()
        outputs: list[jax.Array] = []
        call = None
        if self._is_first_at((primitive, stack)):
            call = self._begin(f"`{primitive.name}`", stack, Op(primitive_op(primitive, params).run), args, jaxprs)
        with self._running(call, outputs):
            yield outputs

    def _is_first_at(self, place: object) -> bool:
        is_first = not self._depth and place not in self._seen
        self._seen.add(place)
        return is_first

    def _begin(self, name: str, stack: Stack, op: Op, args: Sequence[Any], jaxprs: Sequence[Any]) -> CompiledCall:
        inputs = [self._capture.value_of(arg, stack) for arg in args]
        has_effects = any("Debug" not in type(effect).__name__ for jaxpr in jaxprs for effect in jaxpr.effects)
        obstacle = "has side effects" if has_effects else ""
        if any(any_may_vary(internals.nested_constants(jaxpr)) for jaxpr in jaxprs):
            obstacle = "holds a jitted function that closes over arrays"
        start = len(self._capture.log.steps)
        arrays = [as_held(value.live) for value in inputs] if self._capture.run.options.compiled else []
        return CompiledCall(name, stack, op, inputs, self._capture.tapes, start, obstacle, arrays)

    @contextmanager
    def _running(self, call: CompiledCall | None, outputs: list[jax.Array]) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if call is not None:
            call.end = len(self._capture.log.steps)
            call.outputs = [self._capture.values.get(id(output)) for output in outputs]
            self.compiled.append(call)

    def _trace_jit(self, original: Any, function: Any, options: Any, args: Any, kwargs: Any) -> Any:
        capture = self._capture
        if capture.levels() is None:
            return original(function, options, args, kwargs)
        if _is_users(function) and not capture.places.is_inside_jaxpr:
            return internals.Returned(self._open(function, options, args, kwargs)), []
        try:
            return original(function, options, args, kwargs)
        except Exception as error:  # shapes that do not fit are found before any primitive runs
            name = plain_name(getattr(function, "__name__", "jit"))
            arrays = [leaf for leaf in jax.tree_util.tree_leaves(args) if isinstance(leaf, internals.ConcreteArray)]
            capture.log.raised.append(Raised(FailureKind.FORWARD, error, capture.add(name, role_of(name), arrays)))
            raise

    def _open(self, function: Any, options: Any, args: Any, kwargs: Any) -> Any:
        stack = self._capture.places.stack()
        outputs: list[jax.Array] = []
        static = internals.static_arguments(options, len(args))
        args = tuple(arg if position in static else as_arrays(arg) for position, arg in enumerate(args))
        kwargs = {name: arg if name in static else as_arrays(arg) for name, arg in kwargs.items()}
        is_compared = not self._capture.levels() and self._is_first_at((internals.origin_of(options), stack))
        call = self._stage(function, options, args, kwargs, stack) if is_compared else None
        self._opened.append((len(self._capture.log.steps), (args, kwargs)))
        try:
            with self._running(call, outputs):
                result = as_arrays(function(*args, **kwargs))
                outputs += jax.tree_util.tree_leaves(result)
        finally:
            self._opened.pop()
        return result

    def _stage(self, function: Any, options: Any, args: Any, kwargs: Any, stack: Stack) -> CompiledCall | None:
        """Trace it now, as the code would have: later its closure may have changed."""
        randomness = HostRandomness()
        try:
            with internals.unrecorded():
                staged, flat = internals.trace_jit(function, options, args, kwargs)
        except Exception as error:  # run as Python, it may still show where the gradient goes
            self.tracing_error = self.tracing_error or error
            return None
        finally:
            randomness.restore()
        closed = staged.params["jaxpr"]
        op = Op(jit_op(staged.params).run)
        if any_may_vary(closed.consts):
            op, flat = closed_op(closed, flat)
        return self._begin(f"`{staged.params['name']}`", stack, op, flat, [closed.jaxpr])

    def _runs_pmap_as_vmap(self) -> bool:
        """Say whether a `pmap` can run as a `vmap`, whose ops and gradients can be seen, and note it if so."""
        if self._capture.levels() is None or jax.process_count() > 1:
            return False
        self._capture.run.note_unchecked("A `pmap` ran as a `vmap`: its compiled form was not checked.")
        return True

    def _softmax(self, original: Any, x: Any, axis: Any = -1, where: Any = None, *rest: Any) -> Any:
        """Jit `softmax`, as JAX does `log_softmax`, so that it is shown as one op and not as six."""
        if rest or self._capture.levels() is None or not isinstance(axis, int | tuple | None):
            return original(x, axis, where, *rest)
        return _jitted_softmax(x, axis, where)

    def _fori_loop(self, original: Any, lower: Any, upper: Any, body_fun: Any, init_val: Any, **options: Any) -> Any:
        """Run it as a while loop, which has no reverse mode, if jit would have traced one of its bounds."""
        if self._capture.levels() is None or not any(map(self._would_be_traced, (lower, upper))):
            return original(lower, upper, body_fun, init_val, **options)
        start = (jnp.asarray(lower, jnp.result_type(lower, upper)), init_val)
        return jax.lax.while_loop(lambda at: at[0] < upper, lambda at: (at[0] + 1, body_fun(*at)), start)[1]

    def _would_be_traced(self, array: jax.Array) -> bool:
        if not self._opened or not isinstance(array, internals.ConcreteArray):
            return False
        value = self._capture.values.get(id(array))
        is_computed = value is not None and bool(value.step.inputs) and value.step.position >= self._opened[0][0]
        return is_computed or any(leaf is array for leaf in jax.tree_util.tree_leaves(self._opened))


_jitted_softmax = jax.jit(getattr(*internals.SOFTMAX), static_argnums=1)


def _is_users(function: Any) -> bool:
    """Say whether to run a jitted function as Python. Not Flax's lifted ones: each run advances random counters."""
    is_lifted = "flax/core/" in getattr(getattr(function, "__code__", None), "co_filename", "").replace("\\", "/")
    is_library = (getattr(function, "__module__", None) or "").startswith(("jax.", "optax."))
    return internals.is_derivative(function) or not (is_lifted or is_library)
