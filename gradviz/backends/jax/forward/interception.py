"""The JAX trace that receives every primitive of this thread. It has no tracers: the code sees ordinary arrays."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import jax

from gradviz.backends.jax import internals
from gradviz.backends.jax.forward.calls import Calls
from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.forward.control_flow import ControlFlow, evaluate
from gradviz.backends.jax.forward.ops import IDENTITY, Op, closed_op, jit_op, primitive_op
from gradviz.backends.jax.forward.training_loops import TrainingLoops
from gradviz.backends.jax.measure import any_may_vary
from gradviz.backends.jax.state import State
from gradviz.backends.jax.vocabulary import OPAQUE, OPENED, plain_name, role_of
from gradviz.backends.keras.frames import inside_layer
from gradviz.record.source.files import is_user_file
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack

_ONLY_FORWARDS = re.compile(r"stop_gradient|^<")


def _unrecorded(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run a handler under the plain trace, since from 0.11 on JAX has none in force while a primitive is handled."""

    @wraps(method)
    def handle(*args: Any, **params: Any) -> Any:
        with internals.under_trace(internals.EVAL_TRACE):
            return method(*args, **params)

    return handle


class RecordingTrace(internals.Trace):  # type: ignore[misc]  # JAX is untyped
    def __init__(self, capture: Capture, calls: Calls, loops: TrainingLoops, state: State) -> None:
        super().__init__()
        internals.keep_high_primitives(self)
        self._capture = capture
        self._calls = calls
        self._loops = loops
        self._state = state
        flow = ControlFlow(capture)
        self._openers: dict[Any, Callable[..., Sequence[Any]]] = {
            internals.SCAN: flow.run_scan,
            internals.WHILE: flow.run_while,
            internals.COND: flow.run_cond,
        }

    def stage_value(self, value: Any) -> Any:
        with internals.unrecorded():
            array = internals.EVAL_TRACE.stage_value(value)
        if array is not value:
            self._capture.note_from_host(array, value)
        return array

    def cur_qdd(self, mutable: Any) -> Any:
        return internals.EVAL_TRACE.cur_qdd(mutable)

    @_unrecorded
    def process_primitive(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any], /) -> Any:
        if any(isinstance(arg, internals.Tracer) for arg in args):  # a leaked one, for which JAX has its own error
            return internals.EVAL_TRACE.process_primitive(primitive, args, params)
        if internals.is_on_custom_types(primitive, args, params):
            return self._on_custom_types(primitive, args, params)
        if high := internals.high_primitive(params):
            return self._high(high, primitive, args, params)
        if primitive is internals.JIT:
            return self._jit(args, params)
        if primitive is internals.REMAT:
            with self._opened(params["jaxpr"]):
                return internals.eval_jaxpr(params["jaxpr"], (), *args)
        if primitive is internals.CALL:  # JAX 0.10 hands it to `process_call` instead
            with self._opened(params["call_jaxpr"]):
                return evaluate(params["call_jaxpr"], args)
        if primitive in self._openers:
            return self._loop_or_branch(primitive, args, params)
        if self._state.is_about_references(primitive, args):
            outputs = self._state.run_on_references(primitive, args, params)
        else:
            outputs = self._record(primitive.name, primitive_op(primitive, params), args)
        return outputs if primitive.multiple_results else outputs[0]

    def process_call(self, primitive: Any, function: Any, args: Sequence[Any], params: Any, /) -> Any:
        # Remove when JAX 0.10 is dropped.
        with internals.under_trace(self):
            return internals.call(function, args)

    def process_custom_jvp_call(self, primitive: Any, function: Any, rule: Any, args: Any, /, **params: Any) -> Any:
        return self._custom(primitive, (function, rule), args, params)

    def process_custom_vjp_call(
        self, primitive: Any, function: Any, forward: Any, backward: Any, args: Any, /, **params: Any
    ) -> Any:
        return self._custom(primitive, (function, forward, backward), args, params)

    @_unrecorded
    def process_shard_map(self, primitive: Any, function: Any, args: Sequence[Any], **params: Any) -> Any:
        """Record it as one op. It is staged first, to find the arrays that it closes over."""
        results: list[jax.Array] = []

        def flat(*inputs: jax.Array) -> list[Any]:
            results.append(internals.bind_with(primitive, (function,), inputs, params))
            return list(results[0])

        with internals.unrecorded():
            op, inputs = closed_op(jax.make_jaxpr(flat)(*args), args)
        return results[0].update(self._record(primitive.name, op, inputs))

    def _record(self, name: str, op: Op, args: Sequence[Any], is_opaque: bool = False) -> list[Any]:
        capture = self._capture
        # A library function's derivative, where JAX itself transposes, has the function's name and not its role.
        is_derivative = internals.is_transposed(internals.name_stack())
        role = Role.OTHER if is_derivative and "jaxpr" in op.params else role_of(name)
        step = capture.add(name, role, args)
        step.call = IDENTITY if role is Role.STOP else op
        if role is Role.STOP:
            step.label = _library_function(step.stack)
        if is_opaque or name in OPAQUE:
            capture.run.note_unchecked(f"`{name}` is one op here: what happens inside it was not looked at.")
        return capture.produce(step, capture.attempt(step, lambda: op.run(*args)))

    def _jit(self, args: Sequence[Any], params: Mapping[str, Any]) -> Sequence[Any]:
        closed = params["jaxpr"]
        name = plain_name(params["name"])
        is_library = internals.is_in_jax(internals.file_of(closed.jaxpr))
        closes_over = any_may_vary([*closed.consts, *internals.nested_constants(closed.jaxpr)])
        if is_library and not (name in OPENED or closes_over or closed.effects):
            return self._record(name, jit_op(params), args)
        with self._opened(None if is_library else closed.jaxpr):
            return evaluate(closed, args)

    def _high(self, high: internals.High, primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        """Record a hijax primitive: JAX's own as one op, and any other as its ops and a node for its rule."""
        op = primitive_op(primitive, params)
        if high.is_jaxs:
            return self._record(high.name, op, args, is_opaque=not high.is_numpy)
        return self._with_rule(high.name, op.run, args, lambda: internals.as_array_ops(primitive, args, params))

    def _on_custom_types(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        """Record the ops inside a primitive on hijax types, since the log holds only arrays."""
        name = (internals.high_primitive(params) or primitive).name
        self._capture.run.note_unchecked(
            f"`{name}` works on a hijax type, so the ops inside it were differentiated, and not its own rule."
        )
        with internals.under_trace(self):
            return internals.as_array_ops(primitive, args, params)

    def _loop_or_branch(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Sequence[Any]:
        bodies = [params[name] for name in ("jaxpr", "body_jaxpr") if name in params] or params["branches"]
        jaxprs = [body.jaxpr for body in bodies]
        self._loops.before_running([] if params.get("length") == 0 else jaxprs)
        with self._calls.compiled_primitive(primitive, args, params, jaxprs) as outputs, self._opened(*jaxprs):
            outputs += self._openers[primitive](args, **params)
        return outputs

    @contextmanager
    def _opened(self, *jaxprs: Any) -> Iterator[None]:
        capture = self._capture
        if not (capture.is_differentiating or capture.has_unseen_gradients or capture.places.is_inside_jaxpr):
            capture.has_unseen_gradients = any(internals.takes_gradient(jaxpr) for jaxpr in jaxprs if jaxpr)
        with capture.places.inside_jaxpr(), internals.under_trace(self):
            yield

    @_unrecorded
    def _custom(self, primitive: Any, functions: tuple[Any, ...], args: Sequence[Any], params: Any) -> Sequence[Any]:
        """Record a function with a custom rule: JAX's own as one op, any other as its ops and a node for the rule."""
        capture = self._capture
        function = functions[0]
        name = plain_name(internals.name_of(function))

        def run(*inputs: jax.Array) -> Any:
            internals.make_callable_again(*functions[:2])
            return internals.bind_with(primitive, functions, inputs, params)

        rule_file = internals.file_of(functions[1])
        if internals.is_in_jax(internals.file_of(function)) and not (rule_file and is_user_file(rule_file)):
            step = capture.add(name, role_of(name), args)
            step.call = Op(run)
            return capture.produce(step, capture.attempt(step, lambda: internals.call(function, args)))
        return self._with_rule(name, run, args, lambda: internals.call(function, args))

    def _with_rule(
        self, name: str, run: Callable[..., Any], args: Sequence[Any], body: Callable[[], Sequence[Any]]
    ) -> list[jax.Array]:
        """Record the ops of `body`, then a node that is differentiated as `run` is."""
        capture = self._capture
        start = len(capture.log.steps)
        with internals.under_trace(self):
            results = body()
        inner = [step for step in capture.log.steps[start:] if step.inputs]
        step = capture.add(name, Role.CUSTOM, [*args, *results])
        count = len(args)  # so that the op does not hold the arrays
        step.call = Op(lambda *inputs: run(*inputs[:count]), arguments=count)
        for each in inner:
            each.rule = step
        return capture.produce(step, results)


def _library_function(stack: Stack) -> str:
    """Name the library function that holds a stop. Empty if the user wrote the stop."""
    names = (frame._function for frame in inside_layer(stack.library_frames) if not internals.is_plumbing(frame.file))
    return next((name for name in names if not _ONLY_FORWARDS.search(name)), "")
