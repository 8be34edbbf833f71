"""Every private name of Paddle that gradviz uses. Importing this file checks them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from types import BuiltinFunctionType, FrameType
from typing import Any, TypeAlias

import paddle

from gradviz.record.cpython.references import read_without_leak

Tensor: TypeAlias = Any  # a `paddle.Tensor`, whose types mypy does not read

# What is hooked, as dotted paths below `paddle`.
BACKWARD = "base.core.eager.run_backward"
PARTIAL_BACKWARD = "base.core.eager.run_partial_grad"
SWITCH_AUTOGRAD = "base.core._set_has_grad"
TO_TENSOR = "tensor.creation._to_tensor_non_static"
NEW_PARAMETER = "base.framework.EagerParamBase.__init__"
CALL_RULE = "autograd.py_layer.PyLayerBackward.backward"
CALL_STATIC_FUNCTION = "jit.dy2static.program_translator.StaticFunction.__call__"
READ_ELEMENT = "Tensor._getitem_from_offset"
STATIC_GRADIENTS = "autograd.ir_backward.calc_gradient_helper"
SWITCH_PROGRAM = "pir.core.switch_main_program"
CALLSTACK = "op_callstack"  # an attribute of a program's op
MAKES_SEEDS = "prepare_grad_outputs"  # the function that starts a program's backward pass
TENSOR_OPS = {
    "_getitem_dygraph": "getitem",
    "_setitem_dygraph": "setitem_",
    "_new_shared_tensor": "share",
    "_use_gpudnn": "share",  # adaptive pooling wraps its input anew with it
    "_copy_to": "copy_to",
}
OPTIMIZER_NAMES = "_opti_name_list"  # those that an optimizer has drawn for its state
STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")  # attributes of normalisation layers
FIRST_STATISTICS = {"_mean": 0.0, "_variance": 1.0}

# Functions that are told by name on a stack.
CONVERSIONS = {"_float_": "float()", "_int_": "int()"}
MOVES_LAYER = "_apply"  # behind `Layer.to`
_DECORATORS = ("_decorate_function", "__impl__")  # behind `@no_grad`
_ENTERS_SWITCH = ("__enter__", "_set_grad_enabled")
ONLY_SWITCHES = frozenset(  # they switch autograd or a flag for their caller, and do nothing else
    {*_DECORATORS, *_ENTERS_SWITCH, "__init__", "__call__", "__setattr__", "wrapper", "_switch_tracer_mode_guard_"}
    | {"trainable", "requires_grad", "requires_grad_"}
)

_TENSOR_METHODS = "_register_grad_hook _remove_grad_hook _share_underline_tensor_to _is_initialized _unset_fake_empty"
_CORE = "_get_amp_attrs AmpLevel eager._is_run_in_backward has_vjp has_custom_vjp"
_REQUIRED = (
    *(BACKWARD, PARTIAL_BACKWARD, SWITCH_AUTOGRAD, TO_TENSOR, NEW_PARAMETER, CALL_RULE, CALL_STATIC_FUNCTION),
    *(READ_ELEMENT, STATIC_GRADIENTS, SWITCH_PROGRAM, f"autograd.ir_backward.{MAKES_SEEDS}"),
    *(
        "_C_ops.squared_l2_norm",
        "_legacy_C_ops",
        "base.unique_name.generator",
        "base.libpaddle.pir.get_used_external_value",
    ),
    *(f"base.core.{name}" for name in _CORE.split()),
    *(f"Tensor.{name}" for name in (*TENSOR_OPS, *_TENSOR_METHODS.split(), "_offset", "grad_")),
)


def place_of(path: str) -> tuple[Any, str]:
    """The owner and the name of a dotted path."""
    *owners, name = path.split(".")
    return reduce(getattr, owners, paddle), name


_CHECKED = [getattr(*place_of(path)) for path in _REQUIRED]


@cache
def op_bindings() -> list[tuple[Any, str, str]]:
    """List each module that holds a C++ op, with the op's name there and its own. Some import theirs by name."""
    names = {
        id(op): name
        for table in (paddle._legacy_C_ops, paddle._C_ops)
        for name, op in vars(table).items()
        if isinstance(op, BuiltinFunctionType) and not name.rstrip("_").endswith("_grad")
    }
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == "paddle" and "libpaddle" not in name
    ]
    return [
        (module, alias, names[id(op)])
        for module in {id(module): module for module in modules}.values()
        for alias, op in vars(module).items()
        if id(op) in names
    ]


def run_backward(roots: list[Tensor], seeds: list[Any], retain_graph: bool) -> None:
    paddle.base.core.eager.run_backward(roots, seeds, retain_graph, None)


def switch_asked_for(frame: FrameType) -> tuple[str | None, Any]:
    """From the frame that switches autograd off: what the code wrote, and the function that this decorates, if any.

    The first is None at the end of a block, which only goes back to the block around it.
    """
    frames = [frame]
    while frames[-1].f_back is not None and (len(frames) < 2 or frames[-1].f_code.co_name in _ENTERS_SWITCH):
        frames.append(frames[-1].f_back)
    names = [each.f_code.co_name for each in frames]
    if "__exit__" in names[:2]:
        return None, None
    decorated = next((each.f_locals.get("func") for each in frames if each.f_code.co_name in _DECORATORS), None)
    return "set_grad_enabled" if names[1:2] == ["__init__"] else "no_grad", decorated


def is_in_backward() -> bool:
    return bool(paddle.base.core.eager._is_run_in_backward())


def is_parameter(tensor: object) -> bool:
    return issubclass(type(tensor), paddle.base.framework.EagerParamBase)


def has_elements(tensor: Tensor) -> bool:
    return bool(tensor._is_initialized())


def sum_of_squares(tensor: Tensor) -> Any:
    """Compute it in one read, which is many times faster than `paddle.linalg.norm` on a CPU."""
    return paddle._C_ops.squared_l2_norm(tensor)


def storage_of(tensor: Tensor) -> int:
    """Give the address that a tensor and its views have in common."""
    return int(tensor.data_ptr() - tensor._offset()) if tensor.is_dense() and tensor._is_initialized() else id(tensor)


def share_memory(source: Any, target: Tensor) -> None:
    """Give the target the source's elements and in-place version. It keeps its place in the graph."""
    source._share_underline_tensor_to(target)


def keep_storage(tensor: Tensor) -> Callable[[], object]:
    """Return a function that gives the tensor back the memory, the dtype and the device that it has now."""
    kept = paddle.base.core.DenseTensor()
    kept._share_data_with(tensor.get_tensor())
    return lambda: tensor.get_tensor()._share_data_with(kept)


def graph_node(tensor: Tensor) -> Any:
    """Give `grad_fn`. Paddle 3.3 leaks a reference at each read, which would keep the whole graph for good."""
    return read_without_leak(tensor, "grad_fn")  # once it does not, `tensor.grad_fn` will do


def node_of(tensor: Tensor) -> int | None:
    """The address of its node in the graph."""
    node = graph_node(tensor)
    return None if node is None else int(node.node_ptr())


def ends_of_graph(tensors: Iterable[Tensor], known: Container[int] = ()) -> list[int]:
    """The first nodes behind the tensors that are a leaf's or known."""
    ends, seen = [], set[int]()
    todo = list(map(graph_node, tensors))
    while todo:
        node = todo.pop()
        if node is not None and (address := node.node_ptr()) not in seen:
            seen.add(address)
            if address in known or node.name() == "GradNodeAccumulation":
                ends.append(address)
            else:
                todo += node.next_functions
    return ends


def add_gradient_hook(tensor: Tensor, hook: Callable[[Any], None]) -> int:
    return int(tensor._register_grad_hook(hook))


def remove_gradient_hook(tensor: Tensor, number: int) -> None:
    tensor._remove_grad_hook(number)


def set_gradient(tensor: Tensor, gradient: Tensor) -> None:
    tensor.grad_ = gradient
    tensor._unset_fake_empty()


def take_back_name(name: str) -> None:
    """Free the last name that Paddle drew.

    A checkpoint finds an optimizer's state by name, so the next one must be the same.
    """
    stem, _, number = name.rpartition("_")
    counts = paddle.base.unique_name.generator.ids
    if number.isdigit() and counts.get(stem) == int(number) + 1:
        counts[stem] -= 1


def optimizer_parameters(optimizer: Any) -> list[Any]:
    listed = getattr(optimizer, "_parameter_list", None) or []
    return [p for item in listed for p in (item["params"] if isinstance(item, dict) else [item])]


def optimizer_state(optimizer: Any) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor of an optimizer's state, after its own name and that of its parameter."""
    for name, by_parameter in getattr(optimizer, "_accumulators", {}).items():
        for parameter, tensor in by_parameter.items():
            yield name, parameter, tensor


def optimizer_epsilon(optimizer: Any) -> object:
    return getattr(optimizer, "_epsilon", None)


def optimizer_rate(optimizer: Any) -> tuple[float | None, bool]:
    """Read the learning rate, and whether a scheduler gives it."""
    setting = getattr(optimizer, "_learning_rate", None)
    rate = setting() if callable(setting) else setting
    return float(rate) if isinstance(rate, int | float) else None, callable(setting)


def buffers_of(layer: Any) -> Any:
    return layer._buffers


def loss_scale(scaler: Any) -> float | None:
    return float(scaler._scale.item()) if scaler.is_enable() else None


def mixed_precision() -> tuple[Any, str] | None:
    settings = paddle.base.core._get_amp_attrs()
    return (settings._amp_level, settings._amp_dtype) if int(settings._amp_level) else None


@contextmanager
def under_precision(precision: tuple[Any, str] | None) -> Iterator[None]:
    settings = paddle.base.core._get_amp_attrs()
    outer = settings._amp_level, settings._amp_dtype
    settings._amp_level, settings._amp_dtype = precision or (paddle.base.core.AmpLevel.O0, "float32")
    try:
        yield
    finally:
        settings._amp_level, settings._amp_dtype = outer


@contextmanager
def dynamic_mode() -> Iterator[None]:
    """Enter dynamic mode, with autograd on and mixed precision off, whatever the user's process is in."""
    was_static = not paddle.in_dynamic_mode()
    if was_static:
        paddle.disable_static()
    try:
        with paddle.enable_grad(), under_precision(None):
            yield
    finally:
        if was_static:
            paddle.enable_static()


@contextmanager
def static_mode() -> Iterator[None]:
    was_dynamic = paddle.in_dynamic_mode()
    if was_dynamic:
        paddle.enable_static()
    try:
        with paddle.enable_grad():
            yield
    finally:
        if was_dynamic:
            paddle.disable_static()


def is_compiling_on(function: Any) -> bool:
    return bool(function._program_trans.enable_to_static)


def captured_by(op: Any) -> list[Any]:
    """The outer values that the blocks of a branch or a loop use."""
    return list(paddle.base.libpaddle.pir.get_used_external_value(op))


def has_rule(op: Any) -> bool:
    return bool(op.num_regions() or paddle.base.core.has_vjp(op) or paddle.base.core.has_custom_vjp(op))


def static_gradients(loss: Any, values: list[Any], seed: Any) -> list[Any]:
    return list(paddle.autograd.ir_backward.grad(loss, values, seed, allow_unused=True))
