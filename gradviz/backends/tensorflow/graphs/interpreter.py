"""Running a graph op by op, eagerly, so that a SavedModel or a TensorFlow 1 graph is recorded like any other code."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.capture import Capture
from gradviz.backends.tensorflow.graphs.tensor_lists import LIST_OPS, Items
from gradviz.backends.tensorflow.log_types import (
    TfTensor,
)
from gradviz.backends.tensorflow.measure import carries_gradient
from gradviz.trace.model import Scope
from gradviz.trace.source import Stack

T = TypeVar("T")
Iteration = tuple[int, ...]  # of each TensorFlow 1 loop around an op
Need = tuple[Any, Iteration]
Work = Generator[Need, list[Any], list[Any]]  # asks for other ops' outputs, and ends with its own

_DEAD = object()  # what the branch not taken yields in TensorFlow 1 control flow
_SPENT = [None]  # in place of outputs that no op needs any more
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
_LOOPS = {"While", "StatelessWhile"}
_DATASET_LOOPS = {"ScanDataset", "ReduceDataset"}  # what AutoGraph makes of a `for` over a dataset
_COPIES = {"Identity", "IdentityN", "LoopCond", "NextIteration", "RefIdentity"}


def inner_graphs(op: Any) -> list[Any]:
    """List the graphs that an op calls, in the order in which it chooses among them."""
    if op.type in _CALLS | _DATASET_LOOPS:
        named = [(op.get_attr("f").name, "_called_graph")]
    elif op.type in _LOOPS:
        named = [(op.get_attr(part).name, f"_{part}_graph") for part in ("cond", "body")]
    elif op.type.endswith("If"):
        named = [(op.get_attr("else_branch").name, "_false_graph"), (op.get_attr("then_branch").name, "_true_graph")]
    elif op.type in _BRANCHES:
        named = [(branch.name, f"_branch_graph_{i}") for i, branch in enumerate(op.get_attr("branches"))]
    else:
        return []
    return [internals.called_graph(op, name, attribute) for name, attribute in named]


def is_loop(op: Any) -> bool:
    return op.type in _LOOPS | _DATASET_LOOPS


def all_ops(graph: Any) -> Iterator[Any]:
    todo = [graph]
    while todo:
        for op in todo.pop().get_operations():
            yield op
            todo += inner_graphs(op)


def can_open(op: Any) -> bool:
    if op.type in LIST_OPS or op.type in _CALLS | _BRANCHES | _LOOPS:
        return True
    definition = internals.op_definition(op.type)
    # The devices' shares of a collective wait for each other, so they cannot run one by one.
    is_special = op.type.startswith(("TensorList", "TensorArray", "Xla", "Collective", "Nccl"))
    return definition is not None and not is_special and not any("func" in attr.type for attr in definition.attr)


class _Users:
    """Tells when an op's outputs have been used for the last time, so that they can go as they do in a graph."""

    def __init__(self, wanted: Sequence[TfTensor]) -> None:
        self._wanted = {tensor.op for tensor in wanted}
        self._waiting: dict[Any, set[Any]] = {}  # for each op, those that have yet to use it
        # A custom gradient may close over any tensor of its graph.
        graphs = {tensor.graph for tensor in wanted}
        self._keeps_all = any(_has_own_rule(op) for graph in graphs for op in graph.get_operations())

    def finish(self, op: Any, iteration: Iteration) -> Iterator[Any]:
        """Note that an op has run, and give the ops whose last user it was."""
        if iteration or self._keeps_all:
            return
        for given in {tensor.op for tensor in op.inputs} - self._wanted:
            if given not in self._waiting:
                self._waiting[given] = {user for tensor in given.outputs for user in tensor.consumers()}
            self._waiting[given].discard(op)
            if not self._waiting[given]:
                yield given


class Interpreter:
    def __init__(self, capture: Capture, outside: Callable[[Any], list[Any] | None] = lambda op: None) -> None:
        self._capture = capture
        self._outside = outside  # gives the outputs of the ops that stand for the world: variables, placeholders
        self._inner: dict[Any, list[Any]] = {}
        self._scopes: dict[tuple[str, ...], Scope | None] = {(): capture.log.scope}

    def call(self, graph: Any, arguments: Sequence[Any]) -> list[Any]:
        """Run a function's graph, and return its outputs."""
        feeds = {tensor.ref(): value for tensor, value in zip(graph.inputs, arguments, strict=True)}
        return self.evaluate(graph.outputs, feeds, internals.control_outputs(graph))

    def evaluate(self, tensors: Sequence[TfTensor], feeds: dict[Any, Any], effects: Sequence[Any] = ()) -> list[Any]:
        """Compute the tensors, and run the ops in `effects`. A graph may be too deep for recursion."""
        done: dict[Need, list[Any]] = {}
        users = _Users(tensors)

        def everything() -> Work:
            values = yield from self._values(tensors, (), feeds)
            for op in effects:
                yield op, ()
            return values

        stack: list[tuple[Need | None, Work]] = [(None, everything())]
        answer: list[Any] | None = None
        while stack:
            need, work = stack[-1]
            try:
                wanted = next(work) if answer is None else work.send(answer)
            except StopIteration as finished:
                stack.pop()
                answer = finished.value
                if need is not None:
                    done[need] = answer
                    for spent in users.finish(*need):
                        if any(value is not _DEAD for value in done.get((spent, ()), ())):
                            done[spent, ()] = _SPENT
                continue
            answer = done.get(wanted)
            if answer is None:
                stack.append((wanted, self._work(*wanted, feeds, partial(self._forward_value, done, feeds))))
        assert answer is not None
        return answer

    @staticmethod
    def _forward_value(done: dict[Need, list[Any]], feeds: dict[Any, Any], tensor: TfTensor) -> Any:
        """Look up a tensor's value from the forward run, for a custom gradient that closed over it."""
        if tensor.ref() in feeds:
            return feeds[tensor.ref()]
        outputs = done.get((tensor.op, ()))
        return None if outputs is None else outputs[tensor.value_index]

    @staticmethod
    def _values(tensors: Sequence[TfTensor], iteration: Iteration, feeds: dict[Any, Any]) -> Work:
        values = []
        for tensor in tensors:
            fed = feeds.get(tensor.ref())
            values.append((yield tensor.op, iteration)[tensor.value_index] if fed is None else fed)
        return values

    def _work(self, op: Any, iteration: Iteration, feeds: dict[Any, Any], lookup: Callable[[Any], Any]) -> Work:
        if op.type in ("Enter", "Exit", "Merge", "RefEnter", "RefMerge"):
            return (yield from self._old_control_flow(op, iteration, feeds))
        outputs = self._at(op, lambda: self._outside(op))
        if outputs is not None:
            return outputs
        dead = [_DEAD] * max(len(op.outputs), 1)
        for other in op.control_inputs:
            is_fed = any(tensor.ref() in feeds for tensor in other.outputs)
            if not is_fed and all(value is _DEAD for value in (yield other, iteration) or [None]):
                return dead
        inputs = yield from self._values(op.inputs, iteration, feeds)
        if any(value is _DEAD for value in inputs):
            return dead
        if op.type in ("Switch", "RefSwitch"):
            return [_DEAD, inputs[0]] if inputs[1] else [inputs[0], _DEAD]
        return self._at(op, lambda: self._run(op, inputs, lookup))

    def _old_control_flow(self, op: Any, iteration: Iteration, feeds: dict[Any, Any]) -> Work:
        if op.type.endswith("Enter"):
            return (yield from self._values(op.inputs, iteration[:-1], feeds))
        if op.type == "Exit":
            switch = op.inputs[0].op
            count = 0
            while True:
                ended, going_on = yield switch, (*iteration, count)
                if ended is not _DEAD or going_on is _DEAD:
                    return [ended]
                count += 1
        again = [tensor for tensor in op.inputs if tensor.op.type == "NextIteration"]
        if again and iteration[-1]:
            return [*(yield from self._values(again, (*iteration[:-1], iteration[-1] - 1), feeds)), None]
        for tensor in op.inputs:
            if tensor.op.type != "NextIteration":
                [value] = yield from self._values([tensor], iteration, feeds)
                if value is not _DEAD:
                    return [value, None]
        return [_DEAD, _DEAD]

    def _at(self, op: Any, action: Callable[[], T]) -> T:
        """Run the action under the op's source lines and name scope."""
        capture = self._capture
        outer = capture.log.scope
        capture.log.scope = self._scope(tuple(op.name.split("/")[:-1])) or outer
        try:
            with capture.setting(stack=stack_of(op, capture) or capture.here()):
                return action()
        finally:
            capture.log.scope = outer

    def _scope(self, path: tuple[str, ...]) -> Scope | None:
        for length in range(1, len(path) + 1):
            if path[:length] not in self._scopes:
                self._scopes[path[:length]] = Scope(path[length - 1], "name scope", self._scopes[path[: length - 1]])
        return self._scopes[path]

    def _run(self, op: Any, inputs: list[TfTensor], lookup: Callable[[Any], Any]) -> list[Any]:
        if op.type == "NoOp":
            return []
        if op.type == "Const":
            return [tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)]
        if op.type == "PlaceholderWithDefault":
            return inputs
        if op.type in LIST_OPS:
            return LIST_OPS[op.type](op, *inputs)
        if op.type in _CALLS | _BRANCHES | _LOOPS:
            return self._control_flow(op, inputs)
        inputs = [
            tf.convert_to_tensor(x) if isinstance(x, tf.Variable) and op.type not in _COPIES else x for x in inputs
        ]
        if _has_own_rule(op) and all(type(x) is internals.EagerTensor for x in inputs):
            return self._with_own_rule(op, inputs, lookup)
        if op.type in _COPIES:
            return inputs
        if op.type == "ZerosLike" and isinstance(inputs[0], Items):
            return [inputs[0].with_elements([None] * len(inputs[0].elements))]
        for value in inputs:
            if value.dtype == tf.resource and (variable := internals.variable_behind(value)) is not None:
                internals.variable_accessed(variable)
        return internals.run_seen_op(op.type, len(op.outputs), inputs, _attrs_of(op))

    def _control_flow(self, op: Any, inputs: list[TfTensor]) -> list[Any]:
        if op not in self._inner:
            self._inner[op] = inner_graphs(op)
        graphs = self._inner[op]
        if op.type in _CALLS:
            return self.call(graphs[0], inputs)
        if op.type in _BRANCHES:
            choice = int(bool(inputs[0])) if op.type.endswith("If") else int(inputs[0])
            return self.call(graphs[choice if 0 <= choice < len(graphs) else -1], inputs[1:])
        while self.call(graphs[0], inputs)[0]:
            inputs = self.call(graphs[1], inputs)
        return inputs

    def _with_own_rule(self, op: Any, inputs: list[TfTensor], lookup: Callable[[Any], Any]) -> list[Any]:
        """Run an op with a custom gradient. That works on graph tensors, so it is traced when needed, and run here."""
        attrs = _attrs_of(op)
        outputs = internals.run_op(op.type, len(op.outputs), inputs, attrs)

        def backward(*arriving: Any) -> list[Any]:
            given = [tf.zeros_like(out) if g is None else g for g, out in zip(arriving, outputs, strict=True)]
            rule = internals.graph_gradient_function(op)
            if rule is None:
                return [None] * len(inputs)
            with op.graph.as_default():
                specs = [tf.TensorSpec.from_tensor(out) for out in outputs]
                graph = internals.trace_to_graph("rule", lambda *g: rule(op, *g), specs, {})
            captured = [self._captured(tensor, op.graph, lookup) for tensor in graph.external_captures]
            results = iter(Interpreter(self._capture).call(graph, [*map(tf.convert_to_tensor, given), *captured]))
            return [None if part is None else next(results) for part in tf.nest.flatten(graph.structured_outputs)]

        if any(map(carries_gradient, outputs)):
            internals.record_seen_operation(
                "custom_gradient" if op.type == "IdentityN" else op.type, outputs, inputs, backward
            )
        return outputs

    def _captured(self, tensor: TfTensor, graph: Any, lookup: Callable[[Any], Any]) -> Any:
        if not tf.is_symbolic_tensor(tensor):
            return tensor
        if tensor.graph is not graph:  # a SavedModel's rule refers to another copy of the function's graph
            tensor = graph.get_tensor_by_name(tensor.name)
        value = lookup(tensor)
        return self.evaluate([tensor], {})[0] if value is None else value


def _has_own_rule(op: Any) -> bool:
    return "_gradient_op_type" in op.node_def.attr


def stack_of(op: Any, capture: Capture) -> Stack | None:
    """Find where the user's code built the op, if the graph remembers."""
    stack = capture.run.stacks.of_lines((frame[0], frame[1], frame[2]) for frame in op.traceback or ())
    is_loading = any("saved_model" in frame.file for frame in stack.library_frames)
    return stack if stack.source is not None and not is_loading else None


def _attrs_of(op: Any) -> tuple[Any, ...] | None:
    present = (attr.name for attr in internals.op_definition(op.type).attr if attr.name in op.node_def.attr)
    return tuple(part for name in present for part in (name, _plain(op.get_attr(name)))) or None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(part) for part in value]
    if isinstance(value, tf.DType):
        return value.as_datatype_enum
    return tf.TensorShape(value) if hasattr(value, "unknown_rank") else value
