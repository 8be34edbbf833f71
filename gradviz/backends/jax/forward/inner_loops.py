"""Telling the training loop from a loop of gradient steps inside a loss or a training step.

In `check(function, params)` the two look alike until the loop has ended. So where `steps` would stop a loop that may be
an inner one, the run goes on for a while. It was an inner loop if the function then returns a loss, as in
meta-learning, or takes its first gradient by the parameters, as after an attack on the input. If it does neither, the
log is cut back to where `steps` would have stopped it.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn, cast

import jax

from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.state import FirstValues
from gradviz.record.rehearsal.loops import INNER_FACTOR, LoopLimit
from gradviz.trace.roles import Role

# Meta-learning takes a few steps for each of a few tasks. Training takes ten or more in a row.
_MOST_UPDATES_IN_A_LOSS = 64
_MOST_ADAPTING_STEPS = 8
# Of the arrays that its ops make. A large model's training loop must not go on for long while it is in doubt.
_MOST_BYTES_IN_DOUBT = 2**30


@dataclass(frozen=True, slots=True)
class _Stop:
    """Where `steps` would have stopped the run: the reason, and the length of each list at that moment."""

    reason: str
    steps: int
    passes: int
    holders: int
    unchecked: int


class InnerLoops:
    def __init__(self, capture: Capture, written: FirstValues) -> None:
        self._capture = capture
        self._written = written
        self._stop: _Stop | None = None  # set while the run goes on in doubt
        self._has_given_up = False
        self._has_pass_by_weights = False

    def install(self) -> None:
        """Limit loops to `steps`, but have the limit ask here before it ends the run."""
        # This one returns if the run is to go on. The limit that called it has been replaced by then.
        self._limit_to(self._capture.run.options.steps, cast("Callable[[str], NoReturn]", self._stop_or_go_on))

    def note_pass(self) -> None:
        """Settle the doubt if this pass is the first by the parameters, or if the loop has gone too far for a loss."""
        capture = self._capture
        had_one, self._has_pass_by_weights = self._has_pass_by_weights, capture.lineage.has_pass_by_weights
        if self._stop is None:
            return
        if self._has_pass_by_weights and not had_one:
            self._stop = None
            self.install()
            capture.run.loops.note_pass()
            return
        if any(each.is_weight and each.updates_in_a_row >= _MOST_ADAPTING_STEPS for each in capture.lineage.parameters):
            self._give_up("")
        arrays = (value.live for step in capture.log.steps[self._stop.steps :] for value in step.outputs)
        if sum(getattr(array, "size", 1) * _item_size(array) for array in arrays) > _MOST_BYTES_IN_DOUBT:
            self._give_up("")

    def cut_back(self) -> bool:
        """Drop what ran after `steps` would have stopped the run. Says whether there was any."""
        stop, run, log = self._stop, self._capture.run, self._capture.log
        if stop is None:
            return False
        del log.steps[stop.steps :], log.passes[stop.passes :], log.holders[stop.holders :]
        log.updates[:] = [update for update in log.updates if update.values[0].step.position < stop.steps]
        log.raised[:] = [raised for raised in log.raised if raised.step is None or raised.step.position < stop.steps]
        values = self._capture.values
        for key in [key for key, value in list(values.items()) if value.step.position >= stop.steps]:
            del values[key]
        run.unchecked[stop.unchecked :] = [stop.reason]
        if self._has_given_up:
            run.note_unchecked("If that loop is part of a loss, check `jax.grad` of the loss, which runs it whole.")
        run.was_halted, run.cut_off, self._stop = True, False, None
        return True

    def _limit_to(self, steps: int, halt: Callable[[str], NoReturn]) -> None:
        run = self._capture.run
        run.loops.close()
        run.loops = LoopLimit(steps, run.stacks, halt)

    def _stop_or_go_on(self, reason: str) -> None:
        if self._stop is not None:
            return
        run, log = self._capture.run, self._capture.log
        if run.was_halted or not log.passes:
            run.halt(reason)
        if self._may_return_a_loss():
            self._limit_to(_MOST_UPDATES_IN_A_LOSS, self._give_up)
        elif self._may_be_an_attack():
            self._limit_to((INNER_FACTOR - 1) * run.options.steps + 1, run.halt)
        else:
            run.halt(reason)
        self._stop = _Stop(reason, len(log.steps), len(log.passes), len(log.holders), len(run.unchecked))

    def _give_up(self, reason: str) -> NoReturn:
        self._has_given_up = True
        self._capture.run.halt(reason)

    def _may_return_a_loss(self) -> bool:
        """Rule out what a loss does not do: write a variable, read a number in its loop, or return the weights."""
        log = self._capture.log
        if self._written or any(step.role is Role.EXIT for step in log.steps[log.passes[0].end :]):
            return False
        frames = self._capture.run.stacks.user_frames()
        if not frames:
            return False
        returned = _returned_expressions(frames[0])
        return returned is None or not all(self._holds_weights(each, frames[0]) for each in returned)

    def _holds_weights(self, expression: ast.expr, frame: FrameType) -> bool:
        if isinstance(expression, ast.Tuple):
            return any(self._holds_weights(part, frame) for part in expression.elts)
        if not isinstance(expression, ast.Name):
            return False
        capture = self._capture
        try:
            leaves = jax.tree.leaves(frame.f_locals.get(expression.id))
        except (TypeError, ValueError):  # a dict whose keys cannot be sorted
            return False
        return any(capture.values.get(id(leaf)) in capture.lineage.versions for leaf in leaves)

    def _may_be_an_attack(self) -> bool:
        """Say whether the loop leaves the first argument alone, and updates no more arrays than that has."""
        lineage = self._capture.lineage
        if lineage.are_weights_named or lineage.has_pass_by_weights:
            return False
        return len(self._capture.log.passes[-1].sources) <= len(lineage.weight_ids)


def _item_size(array: jax.Array) -> int:
    return int(getattr(getattr(array, "dtype", None), "itemsize", 0))


def _returned_expressions(frame: FrameType) -> list[ast.expr] | None:
    """List what the running function's `return` statements give. None if its source cannot be read as a `def`."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(frame.f_code))).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    if not isinstance(definition, ast.FunctionDef) or definition.name != frame.f_code.co_name:
        return None
    returned: list[ast.expr] = []
    todo: list[ast.AST] = list(definition.body)
    while todo:
        node = todo.pop()
        if isinstance(node, ast.Return) and node.value is not None:
            returned.append(node.value)
        elif not isinstance(node, ast.FunctionDef):
            todo += ast.iter_child_nodes(node)
    return returned
