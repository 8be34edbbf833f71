"""Every private name of JAX that the backend uses. Importing this file is the check that they all exist."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from traceback import walk_stack
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax._src import (
    ad_checkpoint,
    api,
    array,
    config,
    core,
    custom_derivatives,
    debugging,
    literals,
    mesh,
    pjit,
    pmap,
    sharding_impls,
    source_info_util,
    tree_util,
)
from jax._src.interpreters import ad, batching, partial_eval
from jax._src.lax.control_flow import conditionals, loops

from gradviz.paths import is_own_file
from gradviz.record.cpython.patches import Patches

Trace = core.Trace
Tracer = core.Tracer
VJP = api.VJP
ConcreteArray = array.ArrayImpl
HostArray = literals.TypedNdArray  # a NumPy array on its way into an op
EVAL_TRACE = core.eval_trace
JIT = pjit.jit_p
REMAT = ad_checkpoint.remat_p
SCAN, WHILE, COND = loops.scan_p, loops.while_p, conditionals.cond_p
DEBUGGING = (debugging.debug_callback_p, debugging.debug_print_p)
CALL = core.closed_call_p
under_trace = core.set_current_trace
unrecorded: Callable[[], AbstractContextManager[None]] = core.eval_context
eval_jaxpr = core.eval_jaxpr

_mesh_in_force = mesh.get_concrete_mesh
_mesh_settings: Any = mesh if hasattr(mesh, "device_context") else config  # remove `config` when JAX 0.10 is dropped
_MESH, _ABSTRACT_MESH = _mesh_settings.device_context, _mesh_settings.abstract_mesh_context_manager
_NO_MESH = mesh.empty_concrete_mesh
_DEBUG_EFFECTS = (debugging.DebugEffect, debugging.OrderedDebugEffect)
_flatten = ad.ft.flatten
_linearize = ad.linearize
_transpose = ad.backward_pass3
_Accumulator = ad.ValAccum
_Zero = ad.Zero
_BatchTrace = batching.BatchTrace
_BatchTracer = batching.BatchTracer
_axis_to_front = batching.bdim_at_front
_EAGER_TRACES = (_BatchTrace, ad.JVPTrace, ad.LinearizeTrace)
_context = core.trace_ctx
_sources = source_info_util._source_info_context
_NamedScope = source_info_util.Scope
_Transform = source_info_util.Transform
_prune = partial_eval.dce_jaxpr
_jaxprs_in = core.jaxprs_in_params
_PLUMBING = tuple(
    f"jax/_src/{name}.py"
    for name in (
        *("core", "pjit", "api", "linear_util", "source_info_util", "traceback_util", "tree_util", "tree"),
        *("interpreters/partial_eval", "interpreters/batching", "interpreters/ad"),
    )
)
_BETWEEN_WORDS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_NESTED_CONSTANTS: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()
_FOLDER = os.path.dirname(jax.__file__) + os.sep


def _existing(owner: object, name: str) -> tuple[object, str]:
    getattr(owner, name)
    return owner, name


def _body_of(public: Any) -> CellType:
    """Find the closure cell that holds the real function behind a public one. Every imported alias shares it."""
    cell: CellType = public.__closure__[public.__code__.co_freevars.index("fun")]
    return cell


_TRACE_JIT = _existing(pjit, "_infer_params")
_RUN_JIT = _existing(pjit, "_run_python_pjit")
_PMAP = _existing(pmap, "_cached_shard_map")
SOFTMAX = _existing(sys.modules[jax.nn.softmax.__module__], "_softmax_deprecated")
TRACE_IDENTITY = _existing(core.OpaqueTraceState, "__init__")
_EXITS = ("__array__", "__float__", "__complex__", "__int__", "item", "tolist")
TO_HOST = [_existing(ConcreteArray, name) for name in _EXITS]
_BODIES = {name: _body_of(getattr(jax.lax, name)) for name in ("scan", "fori_loop", "while_loop", "cond", "switch")}
_BODIES["vjp"] = _body_of(jax.vjp)
DEVICE_GET = _existing(api, "_device_get")
JVP = _existing(api, "_jvp")
MAY_VARY = _existing(custom_derivatives, "_maybe_perturbed")
CHECK_SOURCE = _existing(api, "_check_input_dtype_grad")
_IS_OUTSIDE_JIT = _existing(core, "trace_state_clean")
_JIT_CALLER = "cache_miss"  # the other callers of _TRACE_JIT only lower or ask for shapes
_NO_JAXPR = SimpleNamespace(effects=(), consts=())
_make_jit = pjit._cpp_pjit
_WITH_NONES = tree_util.none_leaf_registry
trace_jit = pjit._infer_params
_NO_DONATION: dict[str, Any] = {"donate_argnums": (), "donate_argnames": ()}


def wrap_body(
    patches: Patches, name: str, hook: Callable[..., Any], elsewhere: Callable[..., Any] | None = None
) -> None:
    """Hook a public function of `jax` or `jax.lax`, under whatever name the code has imported it."""
    cell = _BODIES[name]
    original = cell.cell_contents
    patches.callback(setattr, cell, "cell_contents", original)
    cell.cell_contents = patches.guard(original, hook, elsewhere)


@dataclass(frozen=True, slots=True)
class Returned:
    result: Any


def intercept_jit(patches: Patches, hook: Callable[..., Any]) -> None:
    """Send to `hook(trace, function, options, args, kwargs)` each call of a jitted function that is not compiled yet.

    It returns what `trace` does, or `(Returned(result), [])` if it has run the function in some other way.
    """

    def trace(original: Any, *call: Any) -> Any:
        return hook(original, *call) if sys._getframe(2).f_code.co_name == _JIT_CALLER else original(*call)

    def run(original: Any, staged: Any, *call: Any) -> Any:
        if isinstance(staged, Returned):
            return staged.result, [], None, [], _NO_JAXPR, None, None, []
        return original(staged, *call)

    patches.wrap(*_TRACE_JIT, trace)
    patches.wrap(*_RUN_JIT, run)


def mesh_in_force() -> Any:
    """Give the mesh that `jax.set_mesh` has set, or None."""
    found = _mesh_in_force()
    return None if found.empty else found


@contextmanager
def under_mesh(concrete: Any) -> Iterator[None]:
    """Do as `jax.set_mesh`, which refuses to work inside a transformation. None sets no mesh."""
    old, old_abstract = _MESH.get_local(), _ABSTRACT_MESH.get_local()
    try:
        if concrete != mesh_in_force():  # to the caches of `jit`, an empty mesh differs from none
            concrete = _NO_MESH if concrete is None else concrete
            _MESH.set_local(concrete)
            _ABSTRACT_MESH.set_local(concrete.abstract_mesh)
        yield
    finally:
        _MESH.set_local(old)
        _ABSTRACT_MESH.set_local(old_abstract)


def allow_set_mesh(patches: Patches, is_outermost: Callable[[], bool]) -> None:
    """Keep `jax.set_mesh` and `get_mesh` from taking the recording for a `jit`, inside which they raise."""

    def is_outside_jit(original: Any) -> bool:
        return bool(original()) or (sys._getframe(2).f_globals is vars(sharding_impls) and is_outermost())

    patches.wrap(*_IS_OUTSIDE_JIT, is_outside_jit)


def is_jit_disabled() -> bool:
    return bool(config.disable_jit.value)


def static_arguments(options: Any, count: int) -> set[int | str]:
    """Give the positions and names that a jitted call with `count` positional arguments does not trace."""
    positions = (position % count for position in options.static_argnums if -count <= position < count)
    return {*positions, *options.static_argnames}


def origin_of(options: Any) -> object:
    """Give the name, file and line of a jitted function."""
    return options.fun_sourceinfo


def is_library_function(function: Any) -> bool:
    """Say whether a jitted function is JAX's own, and no wrapper that JAX has put around the user's code."""
    module = getattr(function, "__module__", None) or ""
    return module.startswith("jax.") and module not in (pmap.__name__, tree_util.__name__)


def donates(options: Any) -> bool:
    return bool(options.donate_argnums or options.donate_argnames)


def without_donation(params: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the parameters of the `jit` primitive, with no input donated."""
    return {**params, "donated_invars": (False,) * len(params["donated_invars"])}


def staged(function: Any, options: Any, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """Give the closed jaxpr that a jitted call would run, from JAX's cache if it is there, and its inputs."""
    traced, inputs = trace_jit(function, options, args, kwargs)
    return traced.params["jaxpr"], inputs


def jit_without_donation(function: Callable[..., Any], options: Any) -> Any:
    """Jit a function again under its options, less donation. JAX's caches know it, and so share what they can."""
    return _make_jit(function, options._replace(**_NO_DONATION) if donates(options) else options)


def jit_with_second_result(function: Callable[..., Any], options: Any, has_first: bool) -> Any:
    """Jit a function that returns a pair, under the options of one that returns its first half. Nothing is donated.

    Without `has_first`, that half is None.
    """
    changes = dict(_NO_DONATION)
    for name, default in (("out_shardings", sharding_impls.UNSPECIFIED), ("out_layouts", None)):
        first = getattr(options, f"{name}_treedef").unflatten(getattr(options, f"{name}_leaves"))
        leaves, structure = _WITH_NONES.flatten((first, default) if has_first and first is not default else default)
        changes |= {f"{name}_treedef": structure, f"{name}_leaves": tuple(leaves)}
    return _make_jit(function, options._replace(**changes))


def pmap_as_vmap(patches: Patches, is_wanted: Callable[[], bool]) -> None:
    """Run each call of a `pmap` as the `vmap` that computes the same, if `is_wanted` says so then."""

    def prepare(original: Any, function: Any, *rest: Any) -> Any:
        prepared = original(function, *rest)
        if not is_wanted():
            return prepared
        *static, structure, in_axes, out_axes, out_structure, _, _, axis_name = rest

        def flat(*leaves: Any) -> Any:
            args, kwargs = structure.unflatten(leaves)
            if not static:  # they are bound to the function; remove when JAX 0.11 is dropped
                return function.call_wrapped(*args, **kwargs)
            return function(*_with_static(args, *static), **kwargs)

        mapped = jax.vmap(flat, in_axes, out_structure.unflatten(out_axes), axis_name)
        return prepared._replace(jitted_f=mapped, jitted_f_with_shardings=mapped)

    patches.wrap(*_PMAP, prepare)


def _with_static(args: Sequence[Any], positions: Sequence[int] | None, static: Sequence[Any]) -> Sequence[Any]:
    if positions is None:
        return args
    given = dict(zip(positions, args, strict=True))
    rest = iter(static)
    return [given[at] if at in given else next(rest).val for at in range(len(args) + len(static))]


def caller_outside_jax() -> str:
    """Find the file of the code that called the hooked function."""
    files = (frame.f_code.co_filename for frame, _ in walk_stack(sys._getframe()))
    return next(file for file in files if not (file.startswith(_FOLDER) or is_own_file(file)))


def behind_argnums(function: Any) -> tuple[Any, Sequence[int]] | None:
    """Unwrap what `grad`, `jacfwd` or `jacrev` made, into the user's function and its `argnums`. Else None."""
    cells = closure_of(function, "argnums_partial2.<locals>.f_wrapped")
    return (cells["f"].cell_contents, cells["dyn_argnums"].cell_contents) if cells else None


def is_derivative(function: Any) -> bool:
    """Say whether `grad` or the like made it. Only its docstring tells, as it copies the function's name."""
    return str(getattr(function, "__doc__", "")).startswith(("Gradient of", "Value and gradient of", "Jacobian of"))


def closure_of(function: Any, name: str) -> dict[str, CellType] | None:
    """Give a function's free variables, if this is its qualified name."""
    if not isinstance(function, FunctionType) or function.__code__.co_qualname != name:
        return None
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def current_trace() -> Any:
    return _context.trace


def eager_levels(bottom: object) -> list[Any] | None:
    """List the transformations between the running code and `bottom`, innermost first. None while staging."""
    levels = []
    trace = _context.trace
    while isinstance(trace, _EAGER_TRACES):
        levels.append(trace)
        trace = trace.parent_trace
    return levels if trace is bottom else None


def is_vmap(level: Any) -> bool:
    return type(level) is _BatchTrace


def under_parent_of(level: Any) -> Any:
    return under_trace(level.parent_trace)


def unwrap(level: Any, value: Any) -> tuple[Any, int | None]:
    """Give the value just below this transformation, and its mapped axis if a vmap maps it."""
    if not is_vmap(level):
        return level.to_primal_tangent_pair(value)[0], None
    array, axis = level.to_batch_info(value)
    return array, axis


def unwrap_to_front(level: Any, value: Any) -> Any:
    """Give the value just below this vmap, with the mapped axis first. One that is not mapped is repeated."""
    with under_parent_of(level):
        return _axis_to_front(*level.to_batch_info(value), level.axis_data.size)


def mapped_along(level: Any, array: Any, axis: int | None) -> Any:
    """Wrap an array for a vmap again. This is the reverse of `unwrap`."""
    return array if axis is None else _BatchTracer(level, array, axis)


def identity_of(trace: Any) -> object:
    return trace._weakref


def is_in_jax(filename: str | None) -> bool:
    return filename is not None and filename.startswith(_FOLDER)


def is_plumbing(filename: str) -> bool:
    """Say whether this is a file of JAX that only passes calls on."""
    return filename.replace(os.sep, "/").endswith(_PLUMBING)


def traceback_in_force() -> Any:
    """Give the traceback of the equation that is being evaluated, or None."""
    return _sources.context.traceback


def places_of(traceback: Any, base: CodeType | None) -> tuple[list[tuple[CodeType, int, int]], bool]:
    """List the frames below the start of tracing or below `base`, outermost first, and say if `base` was not met."""
    places: list[tuple[CodeType, int, int]] = []
    for code, offset in zip(*traceback.raw_frames(), strict=True):
        is_tracing = code.co_name.startswith("trace_to_") and is_in_jax(code.co_filename)
        if is_tracing or code is base:
            return places[::-1], is_tracing
        if places or not is_plumbing(code.co_filename):
            places.append((code, offset, traceback.code_addr2line(code, offset)))
    return places[::-1], True


def name_stack() -> tuple[Any, ...]:
    return tuple(_sources.context.name_stack.stack)


def named_scopes(entries: Sequence[Any]) -> list[Any]:
    return [entry for entry in entries if type(entry) is _NamedScope]


def is_transposed(entries: Sequence[Any]) -> bool:
    return any(type(entry) is _Transform and entry.name == "transpose" for entry in entries)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yield a jaxpr's equations, and those of the jaxprs inside it."""
    todo = [jaxpr]
    seen: set[int] = set()
    while todo:
        for equation in todo.pop().eqns:
            yield equation
            inner = [each for each in _jaxprs_in(equation.params) if id(each) not in seen]
            seen.update(map(id, inner))
            todo += inner


def bodies_of(equation: Any) -> Iterator[Any]:
    """Yield the jaxprs that an equation calls, branches to or loops over."""
    yield from _jaxprs_in(equation.params)


def arguments_behind(jaxpr: Any, results: Collection[int]) -> list[bool]:
    """Say for each argument of a jaxpr whether the results at these positions are computed from it."""
    return list(_prune(jaxpr, [position in results for position in range(len(jaxpr.outvars))])[1])


def has_effects_beyond_debugging(jaxpr: Any) -> bool:
    return any(not isinstance(effect, _DEBUG_EFFECTS) for effect in jaxpr.effects)


def takes_gradient(jaxpr: Any) -> bool:
    entries = (entry for equation in equations(jaxpr) for entry in equation.source_info.name_stack.stack)
    return any(type(entry) is _Transform and entry.name in ("jvp", "transpose") for entry in entries)


def nested_constants(jaxpr: Any) -> list[Any]:
    """List the arrays that jitted functions inside it close over. Unlike tracers, they are not made inputs."""
    if jaxpr not in _NESTED_CONSTANTS:
        inner = (equation.params["jaxpr"] for equation in equations(jaxpr) if equation.primitive is JIT)
        _NESTED_CONSTANTS[jaxpr] = [constant for closed in inner for constant in closed.consts]
    return _NESTED_CONSTANTS[jaxpr]


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Count a scan's inputs that are constants, and those that are carried."""
    if "num_consts" in params:  # remove when JAX 0.10 is dropped
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def keep_high_primitives(trace: Any) -> None:
    """Have JAX hand the trace a hijax primitive such as `custom_root` whole, and so with its rule."""
    trace.requires_low = False


def is_on_custom_types(primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> bool:
    """Whether it takes or returns a value of a hijax type, which is no array."""
    types = [core.typeof(arg) for arg in args]
    if not primitive.is_high(*types, **params):
        return False
    if any(each.is_high for each in types):  # asked first, since finding the results' types changes a mutable one
        return True
    results, _ = primitive.abstract_eval(*types, **params)
    return any(each.is_high for each in (results if primitive.multiple_results else [results]))


def as_array_ops(primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Run a hijax primitive as the ops that compute it."""
    return primitive.to_lojax(*args, **params)


@dataclass(frozen=True, slots=True)
class High:
    """A hijax primitive. JAX binds them all as one, and tells them apart by a parameter."""

    name: str  # `custom_root` for a `CustomRoot`
    is_jaxs: bool
    is_numpy: bool  # a function of `jax.numpy`, with none of the user's code inside


def high_primitive(params: Mapping[str, Any]) -> High | None:
    if (high := params.get("_prim")) is None:
        return None
    while type(high).__name__ == "VmapOf":  # remove when JAX 0.11 is dropped
        high = high.prim
    name = _BETWEEN_WORDS.sub("_", type(high).__name__).lower()
    module = type(high).__module__
    return High(name, module.startswith("jax."), module.startswith("jax._src.numpy."))


def makes_or_ends_reference(primitive: Any) -> bool:
    return bool(primitive.ref_primitive)


def name_of(function: Any) -> str:
    """Give the name of a function that JAX has wrapped for a primitive."""
    return str(function.debug_info.func_name)


def file_of(function_or_jaxpr: Any) -> str | None:
    file: str | None = function_or_jaxpr.debug_info.func_filename
    return file


def call(function: Any, args: Sequence[Any]) -> Any:
    """Call a function that JAX has wrapped."""
    return function.call_wrapped(*args)


def bind_with(primitive: Any, functions: tuple[Any, ...], args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Apply a primitive that takes wrapped functions."""
    return primitive.bind(*args, subfuns=functions, **params)


def make_callable_again(*functions: Any) -> None:
    """Empty the stores in which JAX's wrapped functions keep side results, as each may be filled only once."""
    for function in functions:
        for store in filter(None, function.stores):
            store.reset()


def linearized(
    function: Callable[..., list[Any]], primals: Sequence[Any]
) -> tuple[list[Any], list[bool], Callable[[Sequence[Any]], list[Any]]]:
    """Do `jax.vjp`, keeping None apart from zeros. Gives the outputs, which have a derivative, and the pullback."""
    # From 0.11 on, JAX keeps some residuals apart, as a pytree whose leaves follow the tangents.
    outputs, is_constant, jaxpr, residuals, *structured = _linearize(function, _flatten(tuple(primals)), is_vjp=True)

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        totals = [_Accumulator(core.typeof(primal).to_ct_aval()) for primal in primals]
        wanted = [cotangent for cotangent, constant in zip(cotangents, is_constant, strict=True) if not constant]
        _transpose(jaxpr, True, residuals, [*totals, *jax.tree.leaves(structured)], wanted)
        return [None if type(total.freeze()) is _Zero else total.freeze() for total in totals]

    is_constant = list(is_constant)
    return list(outputs), [not constant for constant in is_constant], pullback
