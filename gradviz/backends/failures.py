"""Exceptions, as the trace holds them."""

from __future__ import annotations

import re

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST = 2000


def describe(error: BaseException) -> str:
    """ "Type: message", without terminal colours."""
    message = _COLOURS.sub("", str(error)).strip()
    return f"{type(error).__name__}: {message[:_LONGEST]}{'…' if len(message) > _LONGEST else ''}"
