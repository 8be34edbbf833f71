"""Parameters that reach the cost only as arrays, by way of `get_value` or `eval`."""

from __future__ import annotations

from collections.abc import Iterable

from gradviz.backends.links import link_reentries
from gradviz.backends.log import Value
from gradviz.backends.pytensor import graphs
from gradviz.backends.pytensor.evaluation import Evaluation
from gradviz.backends.pytensor.joints import ImpliedStop
from gradviz.backends.pytensor.measure import Datum, stats_of
from gradviz.backends.pytensor.requests import Derivative, Exit
from gradviz.backends.pytensor.state import State
from gradviz.trace.roles import Role


def log_exits(evaluation: Evaluation, derivative: Derivative, exits: Iterable[Exit], state: State) -> bool:
    """Those that may explain why a parameter is no part of the cost. Returns whether there were any."""
    absent = set(derivative.wrt).difference(graphs.ancestors(derivative.roots, by_value=True))
    count = len(evaluation.steps)
    for left in exits if absent and evaluation.has_values else ():
        behind = graphs.ancestors([left.variable])
        if absent.isdisjoint(behind):
            continue
        shared = {each: state.read(each) for each in behind if graphs.is_shared(each)}
        evaluation.values = {**shared, **left.values, **evaluation.values}
        [value] = evaluation.run([left.variable])
        if isinstance(value, Value):
            step = evaluation.add(left.op, Role.EXIT, [value], left.stack, None, ImpliedStop(gives_zeros=False))
            step.outputs = [Value(step, Datum(value.live.type, value.live.data), True, on_host=True)]
    return len(evaluation.steps) > count


def link_constants(evaluation: Evaluation) -> None:
    for step in evaluation.steps:
        if step.role is Role.CONSTANT and step.outputs[0].live.is_float:
            step.origin, step.call = step.outputs[0].live.data, ImpliedStop(gives_zeros=False)
    link_reentries(evaluation.steps, evaluation.capture.run.stacks, lambda value: stats_of(value.live.data))
