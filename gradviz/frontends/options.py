"""The flags that the magics and the command line share, and what their values mean."""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, field
from typing import Any

from gradviz.errors import WrongValueError
from gradviz.record.request import USER_OPTIONS

EXPRESSION = "EXPR"


@dataclass(frozen=True, slots=True)
class Flag:
    """An option as it is typed after a magic or a command."""

    name: str
    value: str | None  # what its value is called in the help; None for a switch
    help: str

    @property
    def keyword(self) -> str:
        """The keyword of `check` that it sets."""
        return self.name.lstrip("-").removeprefix("no-").replace("-", "_")


def _flag_for(option: Field[Any]) -> Flag:
    """Make the flag for a field of `Options`. A switch that is on by default gets one that turns it off."""
    prefix = "--no-" if option.default is True else "--"
    default = f" (default {option.default:,})" if type(option.default) is int else ""
    return Flag(prefix + option.name.replace("_", "-"), option.metadata["value"], option.metadata["help"] + default)


SAVE = Flag("--save", "FILE", "write the report as .svg, .html, .json or .dot; may be repeated")
WATCH = Flag("--watch", None, "really train, at full speed, and stop at the first step that goes bad")
FLAGS = (*map(_flag_for, USER_OPTIONS), SAVE, WATCH)


@dataclass(slots=True)
class Request:
    """What the options ask for."""

    keywords: dict[str, Any] = field(default_factory=dict)  # for `check`
    expressions: dict[str, str] = field(default_factory=dict)  # keywords whose values the checked code may define
    save: list[str] = field(default_factory=list)
    watch: bool = False

    def add(self, option: Flag, value: str = "") -> None:
        """Take in one flag with its value as it was typed."""
        if option.value and not value.strip():
            raise WrongValueError(f"{option.name} needs a value: write {option.name} {option.value}.")
        match option.name, option.value:
            case "--save", _:
                self.save.append(value)
            case "--watch", _:
                self.watch = True
            case _, None:
                self.keywords[option.keyword] = not option.name.startswith("--no-")
            case _, "N":
                self.keywords[option.keyword] = _count(option, value)
            case _, "GLOB" | "KIND":
                # A comma in brackets belongs to a name such as w[0,1].
                items = (item.strip() for item in re.split(r",(?![^\[]*\])", value))
                self.keywords.setdefault(option.keyword, []).extend(filter(None, items))
            case _, "FILE":
                self.keywords[option.keyword] = value
            case _:
                self.expressions[option.keyword] = _expression(option, value)

    def require_fit_for_watch(self) -> None:
        """Raise if --watch stands beside an option that only a check has."""
        given = {*self.keywords, *self.expressions} - {"wrt"}
        if self.watch and (others := [option.name for option in FLAGS if option.keyword in given]):
            raise WrongValueError(f"--watch cannot be combined with {' or '.join(others)}: leave one side out.")

    def check_keywords(self, defer: Callable[[str, str], object]) -> dict[str, Any]:
        """Give the keywords for `check`. `defer` is called with each expression and its flag, to evaluate it later."""
        deferred = {keyword: defer(code, f"--{keyword}") for keyword, code in self.expressions.items()}
        return self.keywords | deferred


def unknown_option(flag: str, known: Iterable[Flag], help_command: str) -> WrongValueError:
    """Make the error for a mistyped flag, with the nearest known one."""
    close = difflib.get_close_matches(flag, [option.name for option in known], n=1, cutoff=0.7)
    advice = f"did you mean {close[0]}?" if close else f"{help_command} lists the options."
    return WrongValueError(f"There is no option {flag}: {advice}")


def _count(option: Flag, value: str) -> int:
    try:
        count = int(value)
    except ValueError:
        count = 0
    if count < 1:
        raise WrongValueError(f"{option.name} takes a whole number of at least 1, not {value!r}.")
    return count


def _expression(option: Flag, value: str) -> str:
    try:
        tree = ast.parse(value.strip(), mode="eval")
    except (SyntaxError, ValueError):
        raise WrongValueError(
            f"{option.name} takes a Python expression, and {value!r} is not one: correct it."
        ) from None
    # No option takes a string, so these quotes are a habit from the shell.
    if isinstance(tree.body, ast.Constant) and isinstance(tree.body.value, str):
        return _expression(option, tree.body.value)
    return value.strip()
