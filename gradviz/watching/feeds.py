"""What a step draws its data from by itself, so that its replay gets the same batch.

That is an iterator, a random generator, a position in the data, or a buffer that the step adds to. They are wound back
only for the length of a replay: afterwards the training goes on with the next batch.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from types import FunctionType, SimpleNamespace
from typing import Any

from gradviz.record.cpython.frame_variables import contents_of
from gradviz.record.cpython.heap import Reference, attributes_of
from gradviz.record.readings import StepCall
from gradviz.record.rehearsal.objects.contents import Restore, keep
from gradviz.record.rehearsal.objects.kinds import kind_of
from gradviz.record.rehearsal.objects.reach import LONG, Globals, Reached, Walk
from gradviz.record.rehearsal.tapes import StandIn, Tape, can_be_taped, needs_stand_in
from gradviz.record.request import Target
from gradviz.record.source.files import is_user_file
from gradviz.record.source.loop_bodies import origin_of
from gradviz.record.source.names import without_partials
from gradviz.record.source.ownership import is_users_class
from gradviz.watching.batches import keep_batch

# Each step pays for these, so only the nearest are kept.
_MOST_NUMBERS = 128
_MOST_OF_A_KIND = 16
_MOST_NEW_ITEMS = 64  # that a step may add to a long buffer, or push out of it
_PAUSE_FACTOR = 500  # a search is repeated after this many times as long as it took


@dataclass(slots=True)
class _Found:
    """The feeds in a step's reach."""

    variables: list[Reference] = field(default_factory=list)  # that held an iterator or a number
    objects: list[Any] = field(default_factory=list)  # random generators and buffers
    searches: int = 0
    next_search: float = 0.0


class Feeds:
    """Finds the feeds of each step function, and looks again now and then."""

    def __init__(self) -> None:
        self._found: dict[object, _Found] = {}  # by the step's code

    def mark(self, call: StepCall, while_running: ExitStack) -> Mark:
        """Note where the feeds stand, and what the iterators give until `while_running` is closed."""
        function = without_partials(call.function)
        found = self._found.setdefault(getattr(function, "__code__", None), _Found())
        if found.searches < 2 or time.monotonic() > found.next_search:  # the first step may make some
            _search(call.target.roots if call.target else [call.function, *call.args, *call.kwargs.values()], found)
        call.args = tuple(map(_tapeable, call.args))
        call.kwargs = {name: _tapeable(each) for name, each in call.kwargs.items()}
        variables = [*found.variables, *_closure_of(function)]
        return Mark(variables, found.objects, [*call.args, *call.kwargs.values()], call.batch, while_running)


class Mark:
    """Where the feeds stood when a step began."""

    def __init__(
        self, variables: list[Reference], objects: list[Any], given: list[Any], batch: object, while_running: ExitStack
    ) -> None:
        self._values: list[tuple[Reference, object]] = []
        given = list(given)
        for variable in variables:
            value: Any = variable.read()
            if not _is_number(value):
                if needs_stand_in(value):
                    variable.write(value := StandIn(value))
                    while_running.callback(_take_out, variable, value)
                given.append(value)
                if not can_be_taped(value):
                    continue
            self._values.append((variable, value))
        self._objects = [*objects, *(each for each in given if kind_of(each).generator_state)]
        self._rewinds = [*map(_place_in, self._objects), keep_batch(batch)]
        self._tapes = list({id(each): Tape(each, keep_batch) for each in given if can_be_taped(each)}.values())
        for tape in self._tapes:
            while_running.enter_context(tape.running(is_playing=False))

    def fed(self, target: Target) -> Target:
        """Have the feeds wound back in each run of the target, also in those for toggles and fixes."""
        return replace(target, around=partial(self._wound_back, target.around))

    @contextmanager
    def _wound_back(self, around: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
        with around(), ExitStack() as afterwards:
            for thing in self._objects:
                for restore in keep(thing, kind_of(thing)):
                    afterwards.callback(restore)
            for rewind in self._rewinds:
                rewind()
            for variable, value in self._values:
                afterwards.callback(variable.write, variable.read())
                variable.write(value)
            for tape in self._tapes:
                afterwards.enter_context(tape.running(is_playing=True))
            yield


def _tapeable(thing: Any) -> Any:
    return StandIn(thing) if needs_stand_in(thing) else thing


def _take_out(variable: Reference, stand_in: StandIn) -> None:
    if variable.read() is stand_in:
        variable.write(stand_in.original)


def _place_in(thing: Any) -> Restore:
    """Give what winds back a random generator or a buffer. Of a long buffer only the ends are kept."""
    if type(thing) not in (list, deque) or len(thing) <= LONG:
        return keep(thing, kind_of(thing))[-1]
    length, first, last = len(thing), list(islice(thing, _MOST_NEW_ITEMS)), thing[-1]

    def rewind() -> None:
        newest = enumerate(islice(reversed(thing), _MOST_NEW_ITEMS))
        added = next((count for count, item in newest if item is last), None)
        if added is not None and 0 <= (lost := length + added - len(thing)) <= len(first):
            items = [*first[:lost], *islice(thing, len(thing) - added)]
            thing.clear()
            thing.extend(items)

    return rewind


def _search(roots: Sequence[object], found: _Found) -> None:
    start = time.monotonic()
    reached = list(Walk(("", root) for root in roots))
    in_reach = {id(each.thing) for each in reached}
    numbers, iterators, buffers = list[Reference](), list[Reference](), dict[int, object]()
    for variable in _with_items(_variables_in(reached, roots), in_reach):
        value = variable.read()
        if _is_number(value):
            numbers.append(variable)
        elif id(value) in in_reach and (needs_stand_in(value) or can_be_taped(value)):
            iterators.append(variable)
        elif id(value) in in_reach and type(value) in (list, deque):
            buffers[id(value)] = value
    generators = [each.thing for each in reached if each.kind.generator_state]
    found.variables = [*iterators[:_MOST_OF_A_KIND], *numbers[:_MOST_NUMBERS]]
    found.objects = [*generators[:_MOST_OF_A_KIND], *islice(buffers.values(), _MOST_OF_A_KIND)]
    found.searches += 1
    found.next_search = start + _PAUSE_FACTOR * (time.monotonic() - start)


def _variables_in(reached: Sequence[Reached], roots: Sequence[object]) -> Iterator[Reference]:
    """Yield the variables of the user's own modules, functions and objects, and of what the step is given."""
    given = {id(each) for root in roots for each in (root, *(cell.read() for cell in _closure_of(root)))}
    named = {name for root in roots if type(root) is FunctionType for name in root.__code__.co_names}
    modules: set[int] = set()
    for thing, kind, *_ in reached:
        cls = type(thing)
        if cls is Globals:
            names = thing.namespace
            yield from (_item(names, name) for name in thing.names if _is_number(names.get(name)))
            if id(names) not in modules:
                modules.add(id(names))
                yield from (_item(names, name) for name, value in list(names.items()) if not _is_number(value))
        elif cls is FunctionType:
            yield from _closure_of(thing)
        elif kind.is_plain and (id(thing) in given or cls is SimpleNamespace or is_users_class(cls)):
            table = thing if cls is dict else attributes_of(thing)
            # A library's flags follow state that is not wound back, so only those count that the step's code names.
            is_open = cls in (dict, SimpleNamespace) or is_users_class(cls)
            own = set(islice(table, LONG)) - _set_by_libraries(cls) if is_open else set()
            yield from (_item(table, key) for key in list(islice(table, LONG)) if key in own or key in named)


def _set_by_libraries(cls: type) -> set[str]:
    """Name what the libraries' classes among its bases may set up for themselves, such as a Keras layer's `built`."""
    starts = (vars(base).get("__init__") for base in cls.__mro__ if not is_users_class(base))
    return {name for start in starts if type(start) is FunctionType for name in start.__code__.co_names}


def _with_items(variables: Iterable[Reference], in_reach: set[int]) -> Iterator[Reference]:
    """Yield the variables, and the items of the small tables that they hold."""
    for variable in variables:
        yield variable
        table: Any = variable.read()
        if type(table) in (dict, list) and id(table) in in_reach and len(table) <= _MOST_OF_A_KIND:
            yield from (_item(table, key) for key in (list(table) if type(table) is dict else range(len(table))))


def _is_number(value: object) -> bool:
    return type(value) in (int, float, bool)


def _closure_of(function: object) -> list[Reference]:
    if type(function) is not FunctionType:
        return []
    is_followed = is_user_file(function.__code__.co_filename) or origin_of(function.__code__)
    cells = (function.__closure__ or ()) if is_followed else ()
    return [Reference(partial(contents_of, cell), partial(setattr, cell, "cell_contents")) for cell in cells]


def _item(table: Any, key: object) -> Reference:
    """Refer to an item, which the code may have removed by the time that it is read or written."""

    def read() -> object:
        try:
            return table[key]
        except LookupError:
            return None

    def write(value: object) -> None:
        with suppress(LookupError):
            table[key] = value

    return Reference(read, write)
