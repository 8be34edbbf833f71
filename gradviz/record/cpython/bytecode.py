"""What a function's bytecode says about its loops and its global names."""

from __future__ import annotations

import dis
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType

_NO_FALL_THROUGH = frozenset(
    {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "RETURN_VALUE", "RETURN_CONST", "RERAISE"}
    | {"RAISE_VARARGS"}
)
_READS = frozenset({"LOAD_GLOBAL", "LOAD_NAME"})
_WRITES = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL"})
_TOP_LEVEL_WRITES = frozenset({"STORE_NAME", "DELETE_NAME"})


@dataclass(frozen=True, slots=True)
class Loop:
    """The offsets of a loop's first and last instruction."""

    start: int
    end: int


@lru_cache(maxsize=1024)
def loops_around(code: CodeType, offset: int) -> tuple[Loop, ...]:
    """The loops that hold an instruction, innermost first.

    It follows only the jumps of a run without exceptions, since a handler's jump back into the code is no loop.
    """
    instructions = list(dis.get_instructions(code))
    offsets = [instruction.offset for instruction in instructions]
    todo, seen = [bisect_right(offsets, offset) - 1], set()
    ends: dict[int, int] = {}  # by the loop's start
    while todo:
        position = todo.pop()
        if position in seen or position >= len(instructions):
            continue
        seen.add(position)
        instruction = instructions[position]
        if instruction.opcode in dis.hasjrel:
            todo.append(bisect_right(offsets, instruction.argval) - 1)
            if instruction.argval <= offset <= instruction.offset:
                ends[instruction.argval] = max(ends.get(instruction.argval, 0), instruction.offset)
        if instruction.opname not in _NO_FALL_THROUGH:
            todo.append(position + 1)
    loops: list[Loop] = []
    for start in sorted(ends, reverse=True):
        if not loops or ends[start] > loops[-1].end:  # else a `continue`, which jumps to the test above a `while`
            loops.append(Loop(start, ends[start]))
    return tuple(loops)


def calls_between(code: CodeType, after: int, before: int) -> bool:
    """Whether the code calls anything between two offsets."""
    return any(after < each.offset < before and each.opname.startswith("CALL") for each in dis.get_instructions(code))


def line_at(code: CodeType, offset: int) -> int | None:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)


def is_jumping_back(frame: FrameType) -> bool:
    """Whether the frame is about to begin another iteration of a loop."""
    name = _running_instruction(frame)
    return "JUMP_BACKWARD" in name and name != "JUMP_BACKWARD_NO_INTERRUPT"


def is_repeating(frame: FrameType, offset: int) -> bool:
    """Whether the frame is about to go back to this offset, or to before it."""
    jumps = (each for each in dis.get_instructions(frame.f_code) if each.offset == frame.f_lasti)
    return is_jumping_back(frame) and any(jump.argval <= offset for jump in jumps)


def is_entering_handler(frame: FrameType) -> bool:
    """Whether an exception has just led the frame to a handler, and is not yet `sys.exception()`, or to a `with`."""
    return _running_instruction(frame) in ("PUSH_EXC_INFO", "WITH_EXCEPT_START")


def is_returning(frame: FrameType) -> bool:
    """Whether a frame that is being left returns or yields, and is not left by an exception."""
    return _running_instruction(frame).startswith(("RETURN_", "YIELD_", "RESUME"))


def is_calling(frame: FrameType) -> bool:
    """Whether the frame is at a call that its source spells out, unlike that of an operator or a finaliser."""
    return "CALL" in _running_instruction(frame)


def _running_instruction(frame: FrameType) -> str:
    code = frame.f_code.co_code
    names = (dis.opname[code[offset]] for offset in range(frame.f_lasti, -1, -2))
    return next((name for name in names if name != "CACHE"), "")


@dataclass(frozen=True, slots=True)
class GlobalNames:
    """How a piece of code, with the functions that it defines, uses its module's names."""

    read: tuple[str, ...]
    assigned: frozenset[str]  # at the top level of a cell or a script
    carried: frozenset[str]  # changed, and not made anew: read before they are assigned, or declared `global`
    attributes: frozenset[str]  # what it may look up in a module
    imported: frozenset[str]  # the modules that it imports


@lru_cache(maxsize=2**15)
def global_names(code: CodeType) -> GlobalNames:
    read: dict[str, None] = {}
    assigned, carried, attributes, imported = set[str](), set[str](), set[str](), set[str]()
    for inner in _with_nested(code):
        attributes.update(inner.co_names)
        for instruction in dis.get_instructions(inner):
            name = instruction.argval
            if instruction.opname in _READS:
                read[name] = None
            elif instruction.opname == "IMPORT_NAME":
                imported.add(name)
            elif instruction.opname in _WRITES:
                carried.add(name)
            elif instruction.opname in _TOP_LEVEL_WRITES and inner is code and name not in assigned:
                assigned.add(name)
                if name in read:
                    carried.add(name)
        if "get_ipython" in inner.co_names:  # the code of a magic such as `%time` is a string
            texts = [constant for constant in inner.co_consts if isinstance(constant, str)]
            read.update(dict.fromkeys(re.findall(r"\w+", " ".join(texts))))
            carried.update(re.findall(r"(\w+) *[-+*/]=", " ".join(texts)))
    return GlobalNames(tuple(read), frozenset(assigned), frozenset(carried), frozenset(attributes), frozenset(imported))


def used_imports(code: CodeType) -> set[str]:
    """Name the modules that the code imports and then reads, through any name that the import binds."""
    bound, read = set[tuple[str, str]](), set[str]()
    for inner in _with_nested(code):
        module = None  # of the import statement that the instruction belongs to
        for instruction in dis.get_instructions(inner):
            kind, argument = instruction.opname, instruction.argval
            # Python 3.13 fuses two instructions into one, with two names.
            first, last = argument if kind.count("_FAST") == 2 else (argument, argument)
            if kind == "IMPORT_NAME":
                module = argument
            elif kind.startswith("STORE_") and module:
                bound.add((first, module))
            if "LOAD_" in kind:
                module = None
            if kind in _READS or kind == "LOAD_DEREF" or "LOAD_FAST" in kind:
                read.update((first, last) if kind.startswith("LOAD_") else (last,))
    return {module for name, module in bound if name in read}


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
