"""What a check is asked to do: the code to run, and the options."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from types import CodeType
from typing import Any, Protocol, TypeVar

from gradviz.errors import UsageError, WrongTypeError, WrongValueError
from gradviz.record.allocator import PYTHON_ALLOCATOR, Allocator
from gradviz.record.source.names import listed
from gradviz.record.source.revisions import Revision

T = TypeVar("T")


class Change(Protocol):
    """What a fix changes in the checked code, besides the functions that it calls."""

    def recompiled(self, statements: CodeType, last: CodeType | None) -> tuple[CodeType, CodeType | None]:
        """Give a cell's or a script's statements and last expression, with the patch."""

    def counterpart(self, thing: object) -> object:
        """Give the object that was made anew in place of this one, else the object itself."""

    def bind_names(self) -> None:
        """Point the user's names at the objects that were made anew."""


@dataclass(frozen=True, slots=True)
class Target:
    """The code under check."""

    call: Callable[[], object]
    # Runs it again for a rerun, leaving the user's names as they are. By default, `call`.
    call_again: Callable[[], object] | None = None
    # The user's names, read after the run to name variables and inputs.
    names: Callable[[], Mapping[str, object]] = dict
    # What the code's objects are reached from, to put them back. By default, `call`.
    roots: tuple[object, ...] = ()
    # A context in which the user's names are bound as they were before the first run, and all output is hidden.
    as_before: Callable[[], AbstractContextManager[object]] = nullcontext
    # Makes the target and the options for a fix. By default they stay, and only the functions and the names change.
    changed: Callable[[Change, Options], tuple[Target, Options]] | None = None
    # For a fix: the context in which its patches are in place, and the text that the report shows.
    around: Callable[[], AbstractContextManager[object]] = nullcontext
    revisions: Mapping[str, Revision] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Deferred:
    """An option that is evaluated after the run, because the checked cell may be what builds the model."""

    evaluate: Callable[[], object]
    items: object = None  # if it gave an iterator, which a rerun could not read again


def evaluated(option: object) -> Any:
    """Give an option's value, evaluating it now if it was deferred."""
    if not isinstance(option, Deferred):
        return option
    value = option.evaluate() if option.items is None else option.items
    if isinstance(value, Iterator):
        value = option.items = listed(value)
    return value


def read_after_run(option: object, read: Callable[[Any], T], has_ended: bool) -> T | None:
    """Apply `read` to an option's value. None if the option was not given.

    Also None if `read` refuses the value and the code did not reach its end, since it may not yet have made what the
    option names.
    """
    try:
        value = evaluated(option)
        return None if value is None else read(value)
    except UsageError:
        if has_ended:
            raise
        return None


def _flag(value: str | None, help: str) -> dict[str, str | None]:
    """Describe an option's flag. `value` is what the help calls its value; None for a switch."""
    return {"value": value, "help": help}


@dataclass(frozen=True, slots=True)
class Options:
    """The options of a check. The flags of the magics and of `gradviz run` are made from this list.

    A new option also needs its place in the signature of `check`, which users read.
    """

    wrt: object = field(
        default=None, metadata=_flag("EXPR", "the model, variables, or dict of them, that must get a gradient")
    )
    ignore: str | Iterable[str] = field(
        default=(), metadata=_flag("GLOB", "parameters whose lack of gradient is intended; repeat it or use commas")
    )
    allow: str | Iterable[str] = field(
        default=(), metadata=_flag("KIND", "kinds of finding that become notes; repeat it or use commas")
    )
    frozen: str | Iterable[str] = field(
        default=(), metadata=_flag("GLOB", "parameters that must not change; repeat it or use commas")
    )
    steps: int = field(default=2, metadata=_flag("N", "stop a training loop after N updates"))
    verify: bool = field(default=False, metadata=_flag(None, "also compare derivatives with finite differences"))
    compiled: bool = field(default=True, metadata=_flag(None, "do not run compiled calls a second time, as written"))
    inputs: Mapping[Any, object] | Deferred | None = field(
        default=None, metadata=_flag("EXPR", "a dict of values for a symbolic loss")
    )
    session: object = field(default=None, metadata=_flag("EXPR", "the TensorFlow 1 session that holds the weights"))
    journal: str | os.PathLike[str] | None = field(
        default=None, metadata=_flag("FILE", "a file that names the running op, in case the process dies")
    )
    max_ops: int = field(default=1_000_000, metadata=_flag("N", "stop after N ops"))

    # Not the user's options. A front end is told through the first how far a long check has come, and of slow phases.
    progress: Callable[[str], None] = field(default=lambda message: None)
    allocators: Callable[[], Sequence[Allocator]] = field(default=lambda: [PYTHON_ALLOCATOR])

    def __post_init__(self) -> None:
        for option in USER_OPTIONS:
            given = getattr(self, option.name)
            if type(option.default) is int:
                require_count(option.name, given)
            elif type(option.default) is bool and given not in (True, False):
                raise WrongTypeError(f"{option.name} is {given!r}: pass True or False.")
        if not isinstance(self.inputs, Mapping | Deferred | None):
            raise WrongTypeError(
                f"inputs is a {type(self.inputs).__name__}: pass a dict from placeholders to their values."
            )
        if not isinstance(self.journal, str | os.PathLike | None):
            raise WrongTypeError(f"journal is a {type(self.journal).__name__}: pass the path of a file.")


USER_OPTIONS = tuple(option for option in fields(Options) if option.metadata)


def require_count(name: str, number: Any) -> None:
    """Raise for misuse unless the argument called `name` is a whole number of at least 1."""
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise WrongTypeError(f"{name} is {number!r}: pass a whole number.")
    if number < 1:
        raise WrongValueError(f"{name} is {number}: pass 1 or more.")
