"""Keras's `fit` on JAX, which takes the values out of the model's variables and hands them from step to step.

Here each step reads the variables and writes them, so the model is whole whenever the run stops.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax


def batches_per_call(model: Any) -> int:
    return int(model.steps_per_execution)


def on_batches(train_function: Callable[..., Any], model: Any) -> Callable[[Any], Any]:
    """Make the function that trains the model's variables on one batch."""

    def train_on(batch: Any) -> Any:
        is_alone = model.steps_per_execution == 1 or _short_execution() is None
        logs, state = train_function(_state_of(model), iter([batch if is_alone else _short_execution()([batch])]))
        _attach(state, model)
        return logs

    return train_on


def for_fit(train_on_all: Callable[[Any], Any], model: Any) -> Callable[..., Any]:
    """Give the function the arguments and results with which `fit` calls it."""

    def train_function(state: Any, executions: Iterator[Any]) -> Any:
        _attach(state, model)
        model._jax_state = None  # or else `fit` would end by going back to the start of this call
        return train_on_all(_batches(executions, model)), _state_of(model)

    return train_function


def _batches(executions: Iterator[Any], model: Any) -> Iterator[Any]:
    """Give the batches of the next execution, which Keras has stacked or listed."""
    if model.steps_per_execution == 1 or _short_execution() is None:
        return executions
    execution = next(executions)
    if isinstance(execution, _short_execution()):
        return iter(list(execution))
    count = len(jax.tree.leaves(execution)[0])
    return (jax.tree.map(lambda leaf: leaf[at], execution) for at in range(count))  # noqa: B023


def _short_execution() -> Any:
    """Give the list in which Keras passes batches unstacked. None in a version that never stacks them."""
    return getattr(sys.modules["keras.src.trainers.data_adapters.data_adapter_utils"], "PartialBatchList", None)


def _variables_of(model: Any) -> tuple[list[Any], ...]:
    return model.trainable_variables, model.non_trainable_variables, model.optimizer.variables, model.metrics_variables


def _state_of(model: Any) -> tuple[list[Any], ...]:
    return tuple([variable.value for variable in group] for group in _variables_of(model))


def _attach(state: Any, model: Any) -> None:
    for variables, values in zip(_variables_of(model), state, strict=True):
        for variable, value in zip(variables, values, strict=True):
            variable._value = value
