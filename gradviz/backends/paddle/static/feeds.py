"""Data and weights for a loss whose program the code did not train: from `inputs=`, an earlier run, or stand-ins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from gradviz.backends.paddle.measure import is_symbolic
from gradviz.backends.paddle.state import streams
from gradviz.backends.paddle.static.copies import is_float
from gradviz.backends.paddle.static.program import Op, Program
from gradviz.backends.paddle.static.runs import Execution, variables_in
from gradviz.errors import WrongTypeError, WrongValueError
from gradviz.record.cpython.heap import instances_of
from gradviz.record.request import evaluated
from gradviz.record.run import Run
from gradviz.trace.stats import Array

_STAND_IN_BATCH = 2


def program_of(value: Any) -> Any:
    """Find a value's program, or raise.

    A value does not keep it alive, and reading one whose program is gone crashes the process.
    """
    key = value.hash()
    for program in [paddle.static.default_main_program(), *instances_of(paddle.pir.Program)]:
        if any(result.hash() == key for op in program.global_block().ops for result in op.results()):
            return program
    raise WrongValueError(
        "The value's Program is gone, or it lies inside a branch or a loop: keep the Program in a variable, "
        "and pass a value of its outermost block."
    )


def execution_of(loss: Any, earlier: Sequence[Execution], run: Run) -> tuple[Execution, bool]:
    """Gather a feed and weights for the loss. Also returns whether all are real values, and no stand-ins."""
    program = Program(program_of(loss))
    inputs = evaluated(run.options.inputs)
    same = [each for each in earlier if Program(each.program).ref(loss) is not None]
    if same and inputs is None:
        return same[-1], True
    needed = program.behind(filter(None, [program.ref(loss)]))
    leaves = {program.name_of(op): op for op in program.ops if op.name in ("data", "parameter")}
    feed = _feed(inputs or {}, {name: op for name, op in leaves.items() if name not in program.variables()})
    variables = _fitting(variables_in(_scope(evaluated(run.options.session)), program.variables()), leaves)
    missing = [name for name, op in leaves.items() if op.position in needed and name not in feed | variables]
    kept = set(program.variables())
    if inputs is not None and (unfed := [name for name in missing if name not in kept]):
        raise WrongValueError(f"inputs has no value for {', '.join(map(repr, unfed))}: the loss needs it.")
    if not kept.isdisjoint(missing):
        variables = _fitting(_freshly_initialised(program), leaves) | variables
        fresh = [name for name in missing if name in variables]
        missing = [name for name in missing if name not in variables]
        if fresh:
            run.note_unchecked("The startup program has not been run, so freshly initialised weights were used.")
    for name in missing:
        (variables if name in kept else feed)[name] = _stand_in(leaves[name])
    if missing:
        how = "Run the startup program first" if not kept.isdisjoint(missing) else "Pass `inputs=`"
        run.note_unchecked(
            f"No value was given for {', '.join(f'`{name}`' for name in missing[:3])}{', …' * (len(missing) > 3)}, so "
            f"only the structure was checked: not NaN, zeros or scale. {how}."
        )
    return Execution(program.raw, feed, variables, streams()), not missing


def _fitting(variables: Mapping[str, Array], leaves: Mapping[str, Op]) -> dict[str, Array]:
    """Keep the variables of the right shape, since a scope may hold another program's under the same name."""
    return {name: a for name, a in variables.items() if list(a.shape) == list(leaves[name].raw.result(0).shape)}


def _scope(session: object) -> Any:
    if session is None or isinstance(session, paddle.static.Executor):
        return paddle.static.global_scope()
    if not hasattr(session, "find_var"):
        raise WrongTypeError(
            f"session is a {type(session).__name__}: for Paddle, pass the Scope that holds the weights."
        )
    return session


def _feed(inputs: Mapping[Any, object], placeholders: Mapping[str, Op]) -> dict[str, Any]:
    feed = {}
    for key, given in inputs.items():
        name = key.name if is_symbolic(key) and key.has_name else key
        if not isinstance(name, str) or name not in placeholders:
            known = ", ".join(map(repr, placeholders)) or "none"
            raise WrongValueError(f"inputs has a key that is no `static.data` of the program, which has {known}.")
        declared = placeholders[name].raw.result(0)
        try:
            array = np.asarray(given, _numpy_dtype(declared))
        except (TypeError, ValueError):
            raise WrongTypeError(f"inputs[{name!r}] is a {type(given).__name__}: pass an array of numbers.") from None
        lengths = zip(declared.shape, array.shape, strict=False)
        if len(declared.shape) != array.ndim or any(wanted not in (-1, length) for wanted, length in lengths):
            raise WrongValueError(f"inputs[{name!r}] has shape {list(array.shape)}: pass {list(declared.shape)}.")
        feed[name] = array
    return feed


def _numpy_dtype(value: Any) -> str:
    return str(value.dtype.name).lower().replace("bfloat16", "uint16")


def _freshly_initialised(program: Program) -> dict[str, Array]:
    scope = paddle.static.Scope()
    startup = paddle.static.default_startup_program()
    if startup.num_ops():
        paddle.static.Executor().run(startup.clone(), scope=scope)
    return variables_in(scope, program.variables())


def _stand_in(op: Op) -> Array:
    value = op.raw.result(0)
    shape = [_STAND_IN_BATCH if length < 0 else length for length in value.shape]
    numbers = np.random.default_rng(op.position).uniform(0.1, 0.9, shape) if is_float(value) else np.zeros(shape)
    return np.asarray(numbers, _numpy_dtype(value))
