"""Every private name of PyTorch and Keras that the backend uses. Importing this file checks them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, float32, is_grad_enabled, strided
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode

_NAMES = """
    _C.DisableTorchFunction _C._DisableFuncTorch _C._are_functorch_transforms_active _C._storage_id
    _C._autograd._get_sequence_nr _C._autograd._unsafe_set_version_counter _C._functions.AccumulateGrad
    _C._functorch.get_unwrapped _C._functorch.is_batchedtensor _C._functorch.is_functorch_wrapped_tensor
    _C._len_torch_function_stack _C._pop_torch_function_stack _C._push_on_torch_function_stack
    Tensor._base Tensor._version Tensor._backward_hooks autograd._engine_run_backward
    autograd.function._SingleLevelFunction nn.modules.module._has_any_global_hook
    utils.data.dataloader._BaseDataLoaderIter _C._is_any_autocast_enabled
    _C._will_engine_execute_node _C._current_autograd_node _C._FunctionBase._register_hook_dict
    _functorch.eager_transforms._autograd_grad _functorch.pyfunctorch.temporarily_clear_interpreter_stack
"""
DYNAMO = "torch._dynamo"
ENGINE = (torch.autograd, "_engine_run_backward")
HAS_GLOBAL_HOOKS = (torch.nn.modules.module, "_has_any_global_hook")
MODULE_TABLES = ("_parameters", "_buffers")
HIGHER_ORDER_OPS = "_higher_order_ops"
COMPILED_CHILD = "_orig_mod"
MODULE_HOOK_OP = "BackwardHookFunction"  # the Function to whose node a module adds its backward hooks


def _find(name: str) -> Any:
    return attrgetter(name)(torch)


_CHECKED = [_find(name) for name in _NAMES.split()]
FUNCTIONAL_GRAD = (_find("_functorch.eager_transforms"), "_autograd_grad")
outside_transforms = _find("_functorch.pyfunctorch.temporarily_clear_interpreter_stack")
# What every op asks for is looked up once: the module `torch` has a `__getattr__`, which makes each lookup slow.
_storage_id = _find("_C._storage_id")
_is_wrapper = _find("_C._functorch.is_functorch_wrapped_tensor")
_is_autocast_on = _find("_C._is_any_autocast_enabled")
_AccumulateGrad = _find("_C._functions.AccumulateGrad")
in_transform: Callable[[], bool] = _find("_C._are_functorch_transforms_active")
running_node: Callable[[], Any] = _find("_C._current_autograd_node")
next_node_number: Callable[[], int] = _find("_C._autograd._get_sequence_nr")  # a thread numbers its nodes in order


class unseen:
    """A context for gradviz's own tensor ops: no mode, subclass or torch.func transform takes part."""

    __slots__ = ("_functions", "_transforms")

    def __enter__(self) -> None:
        self._functions = torch._C.DisableTorchFunction()
        self._transforms = torch._C._DisableFuncTorch()  # in force until it is deleted
        self._functions.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._functions.__exit__(None, None, None)
        del self._transforms


class KernelMode(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode, which sees each kernel after autograd has made its node."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else its first use imports the compiler, which takes seconds


def remove_mode(mode: object) -> None:
    """Take a mode off the stack, wherever it is. The code may have left modes of its own above it."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(modes):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def run_body(function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a function of `torch.nn.functional` without letting it hand itself to a mode once more."""
    if hasattr(torch.overrides, "redispatch_function"):  # the rest can go once PyTorch 2.11 is dropped
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    never = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda tensors: False)
    unhooked = FunctionType(function.__code__, function.__globals__ | never, None, function.__defaults__)
    return unhooked(*args, **kwargs)


def storage_key(tensor: Tensor) -> int | None:
    """Identify a tensor's storage. None for a tensor that has none of its own: a sparse one, or a wrapper."""
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None  # a subclass that keeps its elements in other tensors, as quantised weights do
    try:
        return _storage_id(tensor) or None
    except (RuntimeError, TypeError):
        return None


def base_of(tensor: Tensor) -> Any:
    return tensor._base


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int | None) -> None:
    if version is not None and version != version_of(tensor):
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def gradient_hooks(tensor: Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor.coalesce()._values() if tensor.is_sparse else tensor.values()


def node_number(node: Node) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def leaf_of(node: Node) -> Any:
    """Return the tensor into whose `.grad` the node accumulates, or None."""
    return node.variable if type(node) is _AccumulateGrad else None


class SharedHook:
    """One function that runs before each of many nodes. Unlike `register_prehook`, it makes no object for any."""

    def __init__(self, hook: Callable[[Any], None]) -> None:
        self._hooks = {0: hook}
        with unseen():
            self._carrier = torch.empty(0, device="cpu")  # nodes take a table of hooks only from a tensor
            self._carrier._backward_hooks = self._hooks

    def add_to(self, node: Node) -> None:
        node._register_hook_dict(self._carrier)

    def remove(self) -> None:
        self._hooks.clear()


def is_edge_needed(position: int) -> bool:
    """Say, inside a node's hook, whether the running pass wants the gradient on this edge."""
    try:
        return bool(torch._C._will_engine_execute_node(running_node().next_functions[position][0]))
    except RuntimeError:  # its way of saying that the edge ends at one of the pass's sources
        return True


def saves_its_result(node: Node) -> bool:
    return hasattr(type(node), "_raw_saved_result")


def is_plain_autograd() -> bool:
    """Say whether autograd is on, without autocast or a torch.func transform."""
    return is_grad_enabled() and not (_is_autocast_on() or in_transform())


def layers_of(tensor: Tensor) -> list[Tensor]:
    """List a tensor and those that torch.func wrapped in it, the plain one last."""
    layers = [tensor]
    while _is_wrapper(layers[-1]):
        layers.append(torch._C._functorch.get_unwrapped(layers[-1]))
    return layers


def is_plain_float32(tensor: Tensor) -> bool:
    """Say whether the tensor is dense float32 on the CPU, and neither a subclass nor a wrapper."""
    return (
        type(tensor) is Tensor
        and tensor.dtype is float32
        and tensor.is_cpu
        and tensor.layout is strided
        and not (tensor.is_nested or _is_wrapper(tensor))
    )


def is_batched(tensor: Tensor) -> bool:
    return any(map(torch._C._functorch.is_batchedtensor, layers_of(tensor)))


def written_arguments(function: Any) -> list[int] | None:
    """List the positions that a registered operator writes to. None for any other function."""
    if hasattr(function, "overloads"):
        function = getattr(function, function.overloads()[0])
    schema = getattr(function, "_schema", None)
    if schema is None:
        return None
    return [position for position, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]


def function_base() -> Any:
    """Return the base class of `torch.autograd.Function`. The class above it has the `apply` that is written in C."""
    return torch.autograd.function._SingleLevelFunction


def plain_apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    return super(function_base(), function).apply(*args, **kwargs)


def function_behind(node: Node) -> type:
    """Return the custom Function that made this autograd node."""
    function: type = node._forward_cls
    return function


def loader_iterator() -> Any:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def is_first_scheduler_step(scheduler: Any) -> bool:
    """Say whether this call of `step` is the one that a scheduler's constructor makes."""
    return getattr(scheduler, "_step_count", 1) == 0


def decorated_function(frame: FrameType | None) -> Any:
    """Return the decorated function, if this frame is that of a decorator such as `@torch.no_grad()`."""
    is_decorator = frame is not None and frame.f_globals.get("__name__") == "torch.utils._contextlib"
    return frame.f_locals.get("func") if frame is not None and is_decorator else None


def dynamo_frames() -> Any:
    """Return the module through which compiled functions are entered, or None if it is not as expected."""
    module = sys.modules.get(f"{DYNAMO}.eval_frame")
    return module if hasattr(module, "_stance") and hasattr(module, "_callback_from_stance") else None


CHOOSE_COMPILER = "_callback_from_stance"


class _EagerHere:
    """Reads as `torch.compiler.set_stance("force_eager")` on one thread; that function acts on all of them."""

    def __init__(self, stance: Any) -> None:
        self._others = stance
        self._ours = type(stance)("force_eager")
        self._thread = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ours if threading.get_ident() == self._thread else self._others, name)


@contextmanager
def compilation_off() -> Iterator[None]:
    module = dynamo_frames()
    stance = module._stance
    module._stance = _EagerHere(stance)
    try:
        yield
    finally:
        module._stance = stance


def entered_compiled_call(frame: FrameType | None) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]] | None:
    """Read, inside CHOOSE_COMPILER, the compiler's context, the function as written, and its arguments."""
    while frame is not None and frame.f_globals is not vars(dynamo_frames()):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "compile_wrapper" or not frame.f_locals["callback"]:
        return None
    names = frame.f_locals
    return names["self"], names["fn"], names["args"], names["kwargs"]


def wrapped_by_compile(module: Any) -> Any:
    """Return the module inside the result of `torch.compile(module)`, else None."""
    return getattr(module, COMPILED_CHILD) if COMPILED_CHILD in module._modules else None


def keras_optimizer_base() -> Any:
    return sys.modules["keras.src.optimizers.base_optimizer"].BaseOptimizer


def keras_state() -> Any:
    """Return Keras's thread-local state, which holds its global seed generator."""
    return sys.modules["keras.src.backend.common.global_state"].GLOBAL_STATE_TRACKER


def keras_sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers())


def keras_declared_trainable(layer: Any) -> list[Any]:
    """List a layer's own weights that were made to be trained, frozen or not."""
    return list(layer._trainable_variables)


def keras_optimized(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_trainable_variables", ()))


def dataset_of(iterator: Any) -> Any:
    return getattr(iterator, "_dataset", None)


def keras_value(variable: Any) -> Any:
    return vars(variable).get("_value")


def compile_again(context: Any, function: Any) -> Any:
    """Compile the function as the user did. The result has the same settings and shares the compiled code."""
    return lambda *args, **kwargs: context(function)(*args, **kwargs)


def module_behind(function: Any) -> Any:
    """Return the module that a compiled function calls, if `torch.compile` was given one."""
    candidates = (function, getattr(function, "__self__", None), getattr(function, "__wrapped__", None))
    return next((each for each in candidates if isinstance(each, torch.nn.Module)), None)


def traced_frames(error: BaseException) -> list[Any]:
    return list(getattr(error, "real_stack", None) or ())
