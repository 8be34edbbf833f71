"""The variables with which each iteration of a running loop begins, and the call that repeats it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from types import CellType, FrameType, FunctionType
from typing import Any, NoReturn

from gradviz.errors import WrongStateError
from gradviz.record.cpython.bytecode import global_names
from gradviz.record.cpython.frame_variables import contents_of, read_variables, write_variables
from gradviz.record.readings import StepCall
from gradviz.record.rehearsal.objects.contents import keep_mapping
from gradviz.record.rehearsal.tapes import StandIn, needs_stand_in
from gradviz.record.request import Target
from gradviz.record.source.files import is_top_level, is_user_file
from gradviz.record.source.lookups import Lookup, lookups_at
from gradviz.record.source.names import names_seen_by
from gradviz.record.source.running_loops import Loop
from gradviz.watching.early_nan import SkippedLoss

_NO_SOURCE = (
    "Its loop cannot run by itself, since it awaits, or its source is missing or was edited after it was loaded: "
    "load it anew, or put the step in a function for gradviz.watch."
)


class Iterations:
    """One loop in one call of its function. `pass_line` is that of its first backward pass."""

    def __init__(self, frame: FrameType, loop: Loop, pass_line: int) -> None:
        self.frame = frame
        self.loop = loop
        self._is_global = loop.syntax is not None and loop.syntax.is_at_top_level
        # What an iteration makes anew is not kept, since it may be as large as the model's activations.
        self._temporaries, self._targets, at_pass = _names_in(loop, pass_line)
        self._cells = {name: CellType() for name in loop.body.co_freevars} if loop.body else {}
        self._function = loop.body and FunctionType(loop.body, frame.f_globals, closure=tuple(self._cells.values()))
        self._loss = SkippedLoss(at_pass, self._in_frame())

    def begin(self, outer_names: Callable[[], dict[str, object]]) -> StepCall:
        """Give the call that repeats the running iteration, with the variables that it has now.

        A library's loop has no names for the weights, so it takes `outer_names`.
        """
        if self._function is None:
            return StepCall(partial(cannot_repeat, _NO_SOURCE), names=partial(_names_in_sight, self.frame))
        if self._is_global:
            variables, uses = self.frame.f_globals, global_names(self._function.__code__)
            kept = uses.assigned | uses.carried
        else:
            variables = self._variables()
            kept = frozenset({*self._cells, *global_names(self._function.__code__).carried})
        before = {name: variables[name] for name in kept - self._temporaries if name in variables}
        self._fill_cells(before)
        batch = [variables.get(name) for name in self._targets]
        names = partial(self._names, outer_names)
        call = StepCall(self._function, (), {}, names, partial(self._go_back, before), adapt=self._adapt, batch=batch)
        return replace(call, has_bad_loss=lambda: self._loss.is_among(self._in_frame()))

    def variables(self) -> dict[str, object]:
        """Give the variables of the user's functions that the loop runs in; of equal names, the innermost."""
        variables: dict[str, object] = {}
        frame: FrameType | None = self.frame
        while frame is not None and not is_top_level(frame.f_code):
            if is_user_file(frame.f_code.co_filename):
                variables = read_variables(frame) | variables
            frame = frame.f_back
        return {
            name: value.original if type(value) is StandIn else value
            for name, value in variables.items()
            if name.isidentifier()
        }

    def _in_frame(self) -> Mapping[str, object]:
        """Give the variables of the running iteration."""
        return self.frame.f_globals if self._is_global else read_variables(self.frame, self._temporaries)

    def _in_replay(self) -> Mapping[str, object]:
        """Give the variables of the loop's body while it is repeated."""
        return self.frame.f_globals if self._is_global else {name: contents_of(c) for name, c in self._cells.items()}

    def _names(self, outer_names: Callable[[], dict[str, object]]) -> dict[str, object]:
        outer = {} if is_user_file(self.loop.code.co_filename) else outer_names()
        own = {name: value for name, value in names_seen_by(self._function).items() if name not in self._temporaries}
        return outer | own | outer

    def _variables(self) -> dict[str, Any]:
        """Read the function's variables, and the global ones that its loop assigns."""
        assert self._function is not None
        variables = read_variables(self.frame, self._temporaries)
        natives = (name for name in self._cells if needs_stand_in(variables.get(name)))
        if stand_ins := {name: StandIn(variables[name]) for name in natives}:
            write_variables(self.frame, stand_ins)
            variables = read_variables(self.frame, self._temporaries)
        names = self.frame.f_globals
        return variables | {name: names[name] for name in global_names(self._function.__code__).carried & names.keys()}

    def _go_back(self, before: dict[str, object]) -> None:
        self.frame.f_globals.update({name: value for name, value in before.items() if name not in self._cells})
        if self._cells:
            write_variables(self.frame, {name: value for name, value in before.items() if name in self._cells})
            self._fill_cells(read_variables(self.frame))

    def _fill_cells(self, values: dict[str, object]) -> None:
        for name, cell in self._cells.items():
            if name in values:
                cell.cell_contents = values[name]
            else:
                del cell.cell_contents

    def _adapt(self, target: Target) -> Target:
        """Have each run of the replay start from the names as they are now."""
        assert self._function is not None
        names, uses = self.frame.f_globals, global_names(self._function.__code__)
        start = {name: names[name] for name in (*uses.read, *uses.assigned) if name in names}
        return self._loss.returned_by(replace(target, around=partial(_bound, names, start)), self._in_replay)


def cannot_repeat(why: str) -> NoReturn:
    raise WrongStateError(why)


@lru_cache(maxsize=256)
def _names_in(loop: Loop, pass_line: int) -> tuple[set[str], set[str], list[Lookup]]:
    """Name the loop's temporaries, the variables that hold its batch, and what the line of its pass looks up."""
    if loop.syntax is None:
        return set(), set(), []
    lookups = lookups_at(loop.syntax.statements, pass_line)
    return loop.syntax.temporaries(pass_line), loop.syntax.targets, lookups


def _names_in_sight(frame: FrameType) -> dict[str, object]:
    return frame.f_globals | read_variables(frame)


@contextmanager
def _bound(names: dict[str, Any], values: dict[str, object]) -> Iterator[None]:
    with ExitStack() as afterwards:
        afterwards.callback(keep_mapping(names))
        names.update(values)
        yield
