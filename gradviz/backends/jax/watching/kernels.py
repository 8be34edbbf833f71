"""Showing that two compiled programs compute their results by the very same kernels, and so round alike."""

from __future__ import annotations

import re
from typing import Any

_NAME = re.compile(r"%[\w.\-]+")
_COMPUTATION = re.compile(rf"(ENTRY )?({_NAME.pattern}) \(")
_INSTRUCTION = re.compile(rf"\s*(ROOT )?({_NAME.pattern}) = (.*)")
_ARGUMENT = re.compile(r' parameter\(\d+\)(?=.*op_name="(.*?)"[ }])')
_SOURCE = re.compile(r", metadata=\{.*?\}(?=,|$)")


def begins_like(longer: Any, shorter: Any) -> bool:
    """Say whether one executable's first results come from the same kernels as all results of the other.

    XLA prints no large constant, so the caller must compare those. A text that cannot be read shows nothing.
    """
    known: dict[str, str] = {}
    ours, theirs = (_results(each.as_text() or "", known) for each in (longer, shorter))
    return bool(theirs) and ours[: len(theirs)] == theirs


def _results(hlo: str, known: dict[str, str]) -> list[str]:
    """Number each instruction by what it does to which operands, and give the numbers of the program's results."""
    numbers: dict[str, str] = {}  # by the name of an instruction or a computation
    is_entry, computation = False, ""
    for line in hlo.splitlines():
        if header := _COMPUTATION.match(line):
            is_entry, computation = bool(header[1]), header[2]
        elif instruction := _INSTRUCTION.match(line):
            is_root, name, text = instruction.groups()
            if is_entry:  # an argument goes by its name, since JAX leaves out those that a program does not use
                text = _ARGUMENT.sub(lambda argument: f" parameter({argument[1]})", text)
            text = _NAME.sub(lambda used: numbers.get(used[0], used[0]), _SOURCE.sub("", text))
            numbers[name] = known.setdefault(text, f"%{len(known)}")
            if is_root and is_entry:
                return _NAME.findall(text) if " tuple(" in text else [numbers[name]]
            if is_root:
                numbers[computation] = numbers[name]
    return []
