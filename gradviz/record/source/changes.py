"""Whether a file was edited after its code was loaded. Python keeps no copy of the text, so the code is compared."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Sequence
from types import CodeType

from gradviz.record.source.files import is_top_level
from gradviz.record.source.loop_bodies import origin_of


def has_changed(lines: Sequence[str], ran: Collection[CodeType]) -> bool:
    """Say whether any of the functions that ran is not what these lines compile to."""
    if not ran:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            module = compile("\n".join(lines) + "\n", "<compared>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return True
    written: dict[str, list[CodeType]] = {}
    for code in _with_inner(module):
        written.setdefault(code.co_name, []).append(code)
    ran = [origin.code if (origin := origin_of(code)) else code for code in ran]
    return not all(any(_is_source_of(twin, code) for twin in written.get(code.co_name, ())) for code in ran)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _is_source_of(written: CodeType, ran: CodeType) -> bool:
    """Compare loosely, since pytest adds to the code that it loads, and a script may be run in parts."""
    if not _places(ran) <= _places(written):
        return False
    return is_top_level(ran) or _words(written) <= _words(ran)


def _places(code: CodeType) -> set[tuple[int | None, ...]]:
    return {place for place in code.co_positions() if place[2] or place[3]}


def _words(code: CodeType) -> set[object]:
    numbers = (constant for constant in code.co_consts if isinstance(constant, int | float))
    return {*code.co_names, *code.co_varnames, *numbers}
