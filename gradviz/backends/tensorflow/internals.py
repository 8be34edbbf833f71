"""Every private name of TensorFlow and Keras that the backend uses. Importing this file checks them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from operator import attrgetter, methodcaller
from types import MethodType, SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.client.session import BaseSession
from tensorflow.python.distribute import distribute_utils, mirrored_run
from tensorflow.python.eager import context, core, execute, forwardprop, forwardprop_util, record
from tensorflow.python.eager import imperative_grad as imperative
from tensorflow.python.eager import tape as tape_lib
from tensorflow.python.eager.backprop import _gradient_function
from tensorflow.python.eager.forwardprop import _jvp_dispatch
from tensorflow.python.eager.polymorphic_function import atomic_function, tracing_compilation
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function, UnliftedInitializerVariable
from tensorflow.python.eager.polymorphic_function.tf_method_target import TfMethodTarget
from tensorflow.python.framework import constant_op, func_graph, kernels, op_callbacks, op_def_registry, ops
from tensorflow.python.framework.none_tensor import NoneTensorSpec
from tensorflow.python.ops import (
    control_flow_util,
    control_flow_util_v2,
    custom_gradient,
    gen_random_ops,
    gradients_util,
    script_ops,
    while_loop,
)
from tensorflow.python.ops.op_selector import UnliftableError
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable, variable_accessed

from gradviz.backends.tensorflow.log_types import (
    Attrs,
    Husk,
    TfTensor,
    TfVariable,
)
from gradviz.trace.stats import Array

__all__ = [
    "BaseResourceVariable",
    "BaseSession",
    "ConcreteFunction",
    "Function",
    "NoneTensorSpec",
    "ResourceVariable",
    "UnliftableError",
    "variable_accessed",
]

Hook = tuple[object, str]  # what is patched: an owner and a name

FAST_PATH: Hook = (pywrap_tfe, "TFE_Py_FastPathExecute")
EXECUTE: Hook = (execute, "execute")
RECORD_GRADIENT: Hook = (execute, "record_gradient")
RECORD_OPERATION: Hook = (record, "record_operation")
TO_TENSOR: Hook = (constant_op, "convert_to_eager_tensor")
TO_ARRAY: Hook = (ops._EagerTensorBase, "__array__")
TO_HOST: list[Hook] = [(ops._EagerTensorBase, name) for name in ("numpy", "__array__", "__float__", "__int__")]
CAPTURE_AS_CONSTANT: Hook = (ops._EagerTensorBase, "_capture_as_const")
NEW_TAPE: Hook = (tape_lib, "push_new_tape")
PUSH_TAPE: Hook = (tape_lib, "push_tape")
POP_TAPE: Hook = (tape_lib, "pop_tape")
WATCH: Hook = (tape_lib, "watch")
WATCH_VARIABLE: Hook = (tape_lib, "watch_variable")
TAPE_GRADIENT: Hook = (imperative, "imperative_grad")
GRAPH_GRADIENTS: Hook = (gradients_util, "_GradientsHelper")
WATCH_PRIMALS: Hook = (forwardprop.ForwardAccumulator, "_watch")
PUSH_ACCUMULATOR: Hook = (forwardprop.ForwardAccumulator, "_push_accumulator")
POP_ACCUMULATOR: Hook = (forwardprop.ForwardAccumulator, "_pop_accumulator")
CUSTOM_GRADIENT: Hook = (custom_gradient, "_eager_mode_decorator")
NUMPY_FUNCTION: Hook = (script_ops, "py_func_common")
PY_FUNCTION: Hook = (script_ops, "_internal_py_func")
CALL_FUNCTION: Hook = (Function, "__call__")
TRACE_FUNCTION: Hook = (tracing_compilation, "_create_concrete_function")
CALL_GRAPH: Hook = (ConcreteFunction, "_call_flat")
AUTOGRAPH_CALL: Hook = (autograph, "converted_call")
WHILE_LOOP: Hook = (while_loop, "while_loop")
SESSION_RUN: Hook = (BaseSession, "run")
START_REPLICA: Hook = (mirrored_run._MirroredReplicaThread, "start")
MERGE_CALL: Hook = (mirrored_run._MirroredReplicaContext, "_merge_call")
VECTORISE: Hook = (parallel_for, "_pfor_impl")
RUN_REPLICAS: Hook = (mirrored_run, "_call_for_each_replica")
VARIABLE_HANDLE: Hook = (BaseResourceVariable, "handle")
ADD_OP_CALLBACK: Hook = (op_callbacks, "add_op_callback")
REMOVE_OP_CALLBACK: Hook = (op_callbacks, "remove_op_callback")
SET_SEED: Hook = (context.Context, "_set_global_seed")
GET_SEED: Hook = (context, "global_seed")
NEXT_OP_SEED: Hook = (context.Context, "_internal_operation_seed")
_RANDOM_OPS = {
    "random_uniform": "RandomUniform",
    "random_uniform_int": "RandomUniformInt",
    "random_standard_normal": "RandomStandardNormal",
    "truncated_normal": "TruncatedNormal",
    "parameterized_truncated_normal": "ParameterizedTruncatedNormal",
    "multinomial": "Multinomial",
    "random_shuffle": "RandomShuffle",
    "random_gamma": "RandomGamma",
    "random_poisson_v2": "RandomPoissonV2",
}
DRAW: dict[str, Hook] = {op: (gen_random_ops, name) for name, op in _RANDOM_OPS.items()}  # behind `tf.random`

_NEEDED: list[Hook] = [
    *(hook for hook in list(globals().values()) if type(hook) is tuple and len(hook) == 2),
    *TO_HOST,
    *DRAW.values(),
    (pywrap_tfe, "TFE_Py_RegisterGradientFunction"),
    (pywrap_tfe, "TFE_Py_RegisterJVPFunction"),
    (pywrap_tfe, "TFE_Py_TapeSetIsStopped"),
    (ops, "_gradient_registry"),
    (ops.EagerTensor, "_copy_to_device"),
    (atomic_function, "from_func_graph"),
    (atomic_function.function_type_utils, "derive_from_graph"),
    (Function, "_clone"),
    (Function, "_get_concrete_function_garbage_collected"),
    (Function, "_initialize_uninitialized_variables"),
]
_CHECKED = [getattr(owner, name) for owner, name in _NEEDED]

_RESOURCE: int = tf.resource.as_datatype_enum
GRADIENT_SCOPE = "gradient_tape"  # the name scope of a tape's derivatives in a graph
EagerTensor: Any = ops.EagerTensor
VariableOfATrace: Any = UnliftedInitializerVariable
Fallback: Any = core._FallbackException
eager_mode: Callable[[], AbstractContextManager[None]] = context.eager_mode
eager_context = context.context
stop_recording = record.stop_recording
is_followed = record.should_record_backprop  # whether an active tape follows any of these tensors
tapes_are_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped
graph_gradient_function = ops.get_gradient_function
add_op_callback = op_callbacks.add_op_callback
remove_op_callback = op_callbacks.remove_op_callback
is_for_xla = control_flow_util.GraphOrParentsInXlaContext
next_tensor_id: Callable[[], int] = ops.uid
trace_to_graph = func_graph.func_graph_from_py_func

# The unpatched functions: this module is imported before any patch is made.
record_on_tapes = pywrap_tfe.TFE_Py_RecordGradient  # an op, its inputs, attributes, outputs and name scope
plain_record_operation = record.record_operation
plain_gradient_function: Callable[..., Any] = _gradient_function
plain_jvp_function: Callable[..., Any] = _jvp_dispatch
plain_tape_gradient = imperative.imperative_grad
plain_session_run = BaseSession.run
new_tape = tape_lib.push_new_tape
push_tape = tape_lib.push_tape
pop_tape = tape_lib.pop_tape
watch = tape_lib.watch
set_gradient_function = pywrap_tfe.TFE_Py_RegisterGradientFunction
set_jvp_function = pywrap_tfe.TFE_Py_RegisterJVPFunction


def run_op(op: str, outputs: int, inputs: list[TfTensor], attrs: Attrs) -> list[Any]:
    """Run an op unseen by hooks and tapes."""
    return execute.quick_execute(op, outputs, inputs, attrs, context.context()) or []


def run_seen_op(op: str, outputs: int, inputs: list[TfTensor], attrs: Attrs) -> list[Any]:
    """Run an op as TensorFlow's generated wrappers do."""
    results = execute.execute(op, outputs, inputs=inputs, attrs=attrs, ctx=context.context()) or []
    if results and op != "StopGradient" and execute.must_record_gradient():
        execute.record_gradient(op, inputs, attrs, results)
    return results


def untaped_copy(tensor: TfTensor) -> Any:
    """Make a tensor with the same elements that no tape follows."""
    return run_op("Identity", 1, [tensor], ("T", tensor.dtype.as_datatype_enum))[0]


def copy_to(tensor: TfTensor, device: str) -> Any:
    """Copy a tensor to a device, unseen by hooks and tapes."""
    return tensor._copy_to_device(device)


def run_gradient_rule(
    op: str,
    attrs: Attrs,
    inputs: list[TfTensor],
    outputs: list[TfTensor],
    arriving: list[TfTensor],
    skipped: tuple[int, ...] = (),
) -> Any:
    """Run an op's registered derivative, unseen by the observer. Some rules save the work for the `skipped` inputs."""
    return plain_gradient_function(op, attrs, len(inputs), inputs, outputs, arriving, skipped or None, None)


@cache
def read_attributes(dtype: Any) -> tuple[str, int]:
    return "dtype", execute.make_type(dtype, "dtype")


def record_seen_operation(op: str, outputs: list[TfTensor], inputs: list[TfTensor], backward: Any) -> None:
    record.record_operation(op, outputs, inputs, backward)


def tape_inside(tape: Any) -> Any:
    """Get the object on which a GradientTape records. None once it is used up."""
    return tape._tape


def tape_like(tape: Any, inside: Any) -> Any:
    """Make a GradientTape with the options of `tape` that records on `inside`."""
    copy = tf.GradientTape(persistent=tape._persistent)
    copy._tape = inside
    return copy


def plain_constant(value: Any) -> Any:
    context.context().ensure_initialized()
    return EagerTensor(value, context.context().device_name, None)


@contextmanager
def outside_forward_mode() -> Iterator[None]:
    """Let tapes record, even inside `stop_recording`, and keep forward accumulators from doing so."""
    stopped = tapes_are_stopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        with forwardprop_util.push_forwardprop_state():
            yield
    finally:
        if stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


# These run several times for every op, where a Python function would cost too much.
tensor_id: Callable[[Any], int] = attrgetter("_id")
dtype_number: Callable[[Any], int] = methodcaller("_datatype_enum")  # far quicker than `dtype`
element_count: Callable[[Any], int] = methodcaller("_num_elements")
handle_of: Callable[[Any], Any] = attrgetter("_handle")  # of a variable, past any hook on `handle`
view_of: Callable[[Any], Array] = methodcaller("_numpy_internal")  # without a copy, in main memory


def declared_shape(variable: TfVariable) -> tuple[int | None, ...] | None:
    return variable._shape._dims  # type: ignore[no-any-return]


def is_handle(tensor: TfTensor) -> bool:
    return dtype_number(tensor) == _RESOURCE


def shape_of(tensor: TfTensor) -> tuple[int, ...]:
    return tensor.shape if type(tensor) is Husk else tuple(tensor._shape_tuple())


def variable_behind(handle: TfTensor) -> Any:
    reference = getattr(handle, "_parent_trackable", None)
    variable = reference() if reference is not None else None
    return variable if type(variable) is ResourceVariable or isinstance(variable, BaseResourceVariable) else None


def variables_in(graph_input: Any) -> list[Any]:
    """List the plain variables that an input of a graph stands for: none, one, or a copy on each device."""
    is_variable = type(graph_input) is not EagerTensor and isinstance(graph_input, tf.Variable)  # the second is slow
    variable = graph_input if is_variable else variable_behind(graph_input)
    if type(variable) is ResourceVariable:
        return [variable]
    return [] if variable is None else _copies_in(variable)


def _copies_in(variable: TfVariable) -> list[Any]:
    return list(variable._values) if distribute_utils.is_distributed_variable(variable) else [variable]


def first_copy(variable: TfVariable) -> Any:
    """Get the copy that stands for all copies of a distributed variable. Any other variable is returned as it is."""
    return all_copies(variable)[0]


def all_copies(variable: TfVariable) -> list[Any]:
    return _copies_in(distribute_utils.value_container(variable))


def read_all(variables: list[TfVariable]) -> list[Any]:
    """Read variables that are on one device, in one op."""
    attrs = ("N", len(variables), "dtypes", [variable._dtype._type_enum for variable in variables])
    return run_op("_ReadVariablesOp", len(variables), [v._handle for v in variables], attrs) if variables else []


def per_replica(value: Any) -> list[Any]:
    return list(value._values)


def replica_of(thread: Any) -> int | None:
    is_replica = isinstance(thread, mirrored_run._MirroredReplicaThread) and len(thread.devices) > 1
    return int(thread.replica_id) if is_replica else None


def steps_per_execution(model: Any) -> int:
    """Read the model's `steps_per_execution`, which tf_keras keeps in a private variable."""
    variable = vars(model).get("_steps_per_execution")
    return int(model.steps_per_execution if variable is None else variable.numpy())


def legacy_step_function(train_function: Any) -> Any:
    """Get the function of a model and an iterator with which tf_keras runs one training step."""
    return inspect.getclosurevars(train_function.python_function).nonlocals["step_function"]


def step_behind_fetch(train_function: Any, model: Any) -> Any:
    """Get the tf.function for one batch that Keras 3's training function calls from inside a graph, if it does so."""
    if not inspect.isfunction(train_function):
        return None
    fetches_eagerly = "get_next_as_optional" in train_function.__code__.co_names  # as 3.16 does, and 3.13 does not
    if fetches_eagerly and steps_per_execution(model) == 1:
        return None
    step = inspect.getclosurevars(train_function).nonlocals.get("one_step_on_data")
    step = inspect.unwrap(step, stop=lambda each: isinstance(each, Function))
    return step if isinstance(step, Function) else None


def serialised(options: Any) -> Any:
    """Give the options of a dataset as its ops take them."""
    return options._to_proto().SerializeToString()


def op_definition(op: str) -> Any:
    return op_def_registry.get(op)


def has_gradient_rule(op: str) -> bool:
    return op in ops._gradient_registry.list()


def gradient_rule(op: str) -> Any:
    return ops._gradient_registry.lookup(op)


def registered_kernels(op: str) -> Any:
    return kernels.get_registered_kernels_for_op(op).kernel


def seed_state() -> tuple[Any, Any]:
    """Get the global seed, and the generator of op seeds if there is one."""
    return context.context()._seed, getattr(context.context(), "_rng", None)


def clone_function(function: Any) -> Any:
    return function._clone(function.python_function)


def forget_traces(function: Any) -> None:
    """Give a tf.function the state of a new one. A method's keeps the tf.functions that it has made for its objects."""
    vars(function).update(vars(clone_function(function)), _descriptor_cache=function._descriptor_cache)
    vars(function).pop("get_concrete_function", None)


def export_from_copy(function: Any) -> None:
    """Let a copy of a tf.function make the concrete functions that are asked of it, as saving and converting do."""
    if "get_concrete_function" not in vars(function):
        function.get_concrete_function = clone_function(function).get_concrete_function


def own_trace(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Get the trace that a call of the tf.function with these arguments runs, and make it if there is none."""
    return function._get_concrete_function_garbage_collected(*args, **kwargs)


def traces_of(function: Any) -> list[Any]:
    return list(function._function_cache.values())


def part_of(function: Any, needed: set[Any], outputs: list[TfTensor], may_use_xla: bool) -> Any:
    """Make a function with a concrete function's inputs that runs only some of its ops. Run it with `call_flat`."""
    graph = function.graph
    part = SimpleNamespace(
        inputs=graph.inputs,
        outputs=outputs,
        control_outputs=[],
        get_operations=lambda: [op for op in graph.get_operations() if op in needed],
        structured_input_signature=None,
        structured_outputs=None,
        function_captures=graph.function_captures,
        _output_names=None,
        _c_graph=graph._c_graph,
        _functions=graph._functions,
    )
    kind = atomic_function.function_type_utils.derive_from_graph(part)
    made = atomic_function.from_func_graph(
        f"gradviz_part_{ops.uid()}", part, function._attrs if may_use_xla else {}, kind
    )
    made._cached_graph = None  # it would keep the concrete function alive
    return made


def is_of_a_pass(op: Any) -> bool:
    """Say whether an op of a graph was made by a backward pass. Not all of those lie in its name scope."""
    return any(frame.name in ("imperative_grad", "_GradientsHelper") for frame in op.traceback or ())


def strategy_of(variable: TfVariable) -> Any:
    return getattr(distribute_utils.value_container(variable), "distribute_strategy", None)


def run_initialisers(pairs: list[tuple[Any, Any]]) -> None:
    """Give each variable its first value. It is paired with the tensor of a traced graph that computes it."""
    Function._initialize_uninitialized_variables(None, pairs)


def bound_to_its_object(function: Any) -> Any:
    """Bind a compiled method to its real object. Tracing binds it to a proxy, which only AutoGraph unwraps."""
    owner = getattr(function, "__self__", None)
    return MethodType(function.__func__, owner.target) if isinstance(owner, TfMethodTarget) else function


def past_autograph(error: Exception) -> Exception:
    """Mark an exception so that AutoGraph does not replace it by another type with a listing of the stack."""
    vars(error)["ag_pass_through"] = True
    return error


def uses_xla(function: Any) -> bool:
    return bool(function._jit_compile)


def holds_xla(function: Any, ops: list[Any]) -> bool:
    """Say whether XLA compiles a concrete function, or one that these ops of it call."""
    marks = [function._attrs, *(op.node_def.attr for op in ops if op.type.endswith("PartitionedCall"))]
    return any("_XlaMustCompile" in each and each["_XlaMustCompile"].b for each in marks)


def control_outputs(graph: Any) -> list[Any]:
    return list(graph.control_outputs)


def pack_outputs(function: Any, outputs: list[TfTensor]) -> Any:
    return function.function_type.pack_output(outputs)


def called_graph(op: Any, name: str, attribute: str) -> Any:
    """Find the graph of a function that an op calls. The traced one is preferred, as it knows its source lines."""
    graph = getattr(op, attribute, None)
    owner = op.graph
    while graph is None and owner is not None:
        graph = getattr(owner._get_function(name), "cached_graph", None)
        owner = getattr(owner, "outer_graph", None)
    return graph or control_flow_util_v2.get_func_graph(op, None, name)


def declared_trainable(layer: Any) -> list[Any]:
    """List a layer's own weights that were made trainable, whether or not they are frozen now."""
    own = vars(layer).get("_trainable_variables", vars(layer).get("_trainable_weights", ()))
    return list(own)


def sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def backing_variable(variable: TfVariable) -> Any:
    """Get the tf.Variable inside one of Keras 3's, or inside tf_keras's wrapper for mixed precision."""
    own = getattr(variable, "__dict__", {})
    inner = own.get("_value", own.get("_variable"))
    return _copies_in(inner if isinstance(inner, tf.Variable) else variable)[0]


def keras_globals() -> Any:
    """Get Keras 3's thread-local state, which holds its global seed generator and its counters for layer names."""
    module = sys.modules.get("keras.src.backend.common.global_state")
    return getattr(module, "GLOBAL_STATE_TRACKER", None)


def keras_optimizer_base() -> Any:
    return sys.modules["keras.src.optimizers.base_optimizer"].BaseOptimizer


def logits_finder(keras: Any) -> tuple[Any, str] | None:
    """Find the function with which Keras's cross-entropies go back from a softmax or a sigmoid to its input."""
    modules = ("src.backend.tensorflow.ops.nn", "src.backend.tensorflow.nn", "src.backend")
    found = (sys.modules.get(f"{keras.__name__.partition('.')[0]}.{name}") for name in modules)
    return next(((module, "_get_logits") for module in found if hasattr(module, "_get_logits")), None)


def legacy_loss_scalers() -> list[Any]:
    module = sys.modules["tf_keras.src.mixed_precision.loss_scale_optimizer"]
    return [module.LossScaleOptimizer, module.LossScaleOptimizerV3]


def ops_with_gradient_rules() -> list[str]:
    return list(ops._gradient_registry.list())


def calls_of(optimizer: Any) -> Any:
    """Get the variable in which a Keras 3 optimizer counts its calls, also those that only accumulate."""
    return optimizer._iterations


def scaler_variables(optimizer: Any) -> tuple[Any, Any] | None:
    """Get a dynamic loss scaler's scale and its count of good steps. None for any other optimizer."""
    own = vars(optimizer)
    if "dynamic_scale" in own:
        return own["dynamic_scale"], own["step_counter"]
    legacy = own.get("_loss_scale")
    return (legacy.current_loss_scale, legacy.counter) if hasattr(legacy, "counter") else None


def optimized_variables(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_trainable_variables", ()))


def is_restored(function: Any) -> bool:
    return type(function).__name__ == "RestoredFunction"


def is_in_graph(variable: TfVariable) -> bool:
    return bool(getattr(variable, "_in_graph_mode", False))
