"""Call stacks: captured quickly, interned, and given the line that wired what a library runs."""

from __future__ import annotations

import linecache
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from types import CodeType, FrameType, TracebackType

from gradviz.paths import OWN_FOLDER, is_own_file
from gradviz.record.source.cells import cell_source
from gradviz.record.source.files import below_packages, is_top_level, is_user_file
from gradviz.record.source.revisions import Revision
from gradviz.record.source.runners import Runners, runners_in
from gradviz.record.source.wiring import Note, note_on
from gradviz.trace.literals import masked_file
from gradviz.trace.source import NO_STACK, Source, Stack, Wiring


class Stacks:
    """The stacks of one run. Frames at and above `base` belong to the check and are left out."""

    def __init__(self, caller: FrameType | None, revisions: Mapping[str, Revision] | None = None) -> None:
        self.base: FrameType | None = None
        self._revisions = revisions or {}  # of a run with patches, by the name that the code was compiled under
        self.lines: dict[str, Sequence[str]] = {}  # of each user's file that was met, by the name that a Source shows
        self._by_key: dict[tuple[object, ...], Stack] = {}
        self._by_frames: dict[tuple[int, ...], Stack] = {}
        self._sources: dict[tuple[int, int], Source] = {}
        self._fingerprints: dict[Stack, int] = {}
        self._codes: dict[Stack, list[CodeType]] = {}  # also keeps the ids in the keys from being reused
        self._captured: dict[tuple[int, ...], tuple[Stack, Runners | None]] = {}
        self._wired: dict[tuple[Stack, int, Note], Stack] = {}
        self._started = time.perf_counter_ns()
        while caller is not None and caller.f_code.co_filename.startswith(OWN_FOLDER):
            caller = caller.f_back
        # A model that is all library code has no line of the user's but the one that asked for the check.
        by_user = caller is not None and is_user_file(caller.f_code.co_filename)
        self._caller = (self._source(caller.f_code, caller.f_lasti, caller.f_lineno),) if caller and by_user else ()

    def inherit_caller(self, earlier: Stacks) -> None:
        """Take over the first run's caller.

        A rerun is asked for at another line, which must not change any node's id.
        """
        self._caller = earlier._caller

    def capture(self, skip: int = 0) -> Stack:
        """Give the current stack. `skip` is a number of innermost frames that are known to be gradviz's own."""
        frame: FrameType | None = sys._getframe(1 + skip)
        base, key = self.base, []
        while frame is not base and frame is not None:
            key.append(id(frame.f_code))
            key.append(frame.f_lasti)
            frame = frame.f_back
        known = self._captured.get(tuple(key))
        if known is None:
            frames = list(self._frames())[1 + skip :][::-1]
            known = self._captured[tuple(key)] = self._of_frames(frames), runners_in([each.f_code for each in frames])
        stack, runners = known
        if runners is None:
            return stack
        return self._with_wiring(stack, runners, list(islice(self._frames(), 1 + skip, 2 + skip + runners.depths[0])))

    def of_traceback(self, traceback: TracebackType | None) -> Stack:
        places, frames = [], []
        while traceback is not None:
            frames.append(traceback.tb_frame)
            places.append((traceback.tb_frame.f_code, traceback.tb_lasti, traceback.tb_lineno))
            traceback = traceback.tb_next
        codes = [place[0] for place in places]
        stack, runners = self._stack(self._shown(places), codes), runners_in(codes)
        return stack if runners is None else self._with_wiring(stack, runners, frames[::-1])

    def of_lines(self, places: Iterable[tuple[str, int, str]]) -> Stack:
        """The stack of a graph's op, from its (file, line, function) triples."""
        key = tuple(places)
        if key not in self._by_key:
            frames = [self.source_at(*place) for place in key if not place[0].startswith(OWN_FOLDER)]
            self._by_key[key] = Stack(tuple(frames))
        return self._by_key[key]

    def extended(self, outer: Stack, places: Sequence[tuple[CodeType, int, int | None]]) -> Stack:
        """The stack of a traced op: the call that runs it, then the frames that made it, outermost first."""
        stack = Stack((*outer.frames, *self._shown(places)))
        self._codes[stack] = [*self._codes.get(outer, ()), *(place[0] for place in places)]
        return stack

    def made_at(self, made: object) -> Stack:
        """The line that made a layer, as a stack. It is empty if that was not noted."""
        note = note_on(made)
        return NO_STACK if note is None else self._wired_at(NO_STACK, 0, note)

    def of_update(self, stack: Stack, optimizer: object) -> Stack:
        """Give an update that a trainer makes the line that made its optimizer."""
        note = note_on(optimizer)
        if note is None or not stack.is_under_trainer:
            return stack
        return self._wired_at(stack, 0, note)

    def checked_frames(self) -> list[FrameType]:
        """The live frames of the checked code and of the libraries that it calls, outermost first."""
        return [frame for frame in self._frames() if not is_own_file(frame.f_code.co_filename)][::-1]

    def user_frames(self) -> list[FrameType]:
        """The live frames of the user's own code, outermost first."""
        return [frame for frame in self._frames() if is_user_file(frame.f_code.co_filename)][::-1]

    def user_locals(self) -> dict[str, object]:
        """The names of those frames; of equal names, the innermost."""
        return {name: value for frame in self.user_frames() for name, value in frame.f_locals.items()}

    def fingerprint(self, stack: Stack) -> int:
        """24 bits that are the same whenever the same code runs, whether or not its wiring was noted."""
        if stack not in self._fingerprints:
            text = ";".join([f"{frame._function}:{frame.line}:{frame._span}" for frame in stack.running])
            self._fingerprints[stack] = zlib.crc32(text.encode(errors="replace")) & 0xFFFFFF
        return self._fingerprints[stack]

    def codes_from(self, filename: str) -> set[CodeType]:
        """The functions of this file that were on any stack."""
        return {code for codes in self._codes.values() for code in codes if code.co_filename == filename}

    def is_literal(self, stack: Stack, number: float) -> bool:
        """Whether some function on the stack has this number written in it."""
        codes = (code for code in self._codes.get(stack, ()) if not code.co_filename.startswith(OWN_FOLDER))
        constants = (constant for code in codes for constant in code.co_consts)
        return any(type(constant) in (int, float) and abs(constant) == abs(number) for constant in constants)

    def source_at(self, filename: str, line: int, function: str, columns: tuple[int, int] | None = None) -> Source:
        if not is_user_file(filename):
            return Source(below_packages(filename), line, "", function, _is_user=False)
        if revision := self._revisions.get(filename):
            filename, line = revision.name, revision.line_of(line)
            self.lines[filename] = revision.lines
        elif cell := cell_source(filename):
            filename, line = cell.name, line + cell.first_line - 1
            self.lines[filename] = cell.lines
        elif filename not in self.lines:
            linecache.checkcache(filename)
            self.lines[filename] = [text.rstrip("\r\n") for text in linecache.getlines(filename)]
        return source_in(filename, self.lines[filename], line, function, columns)

    def _with_wiring(self, stack: Stack, runners: Runners, innermost_first: Sequence[FrameType]) -> Stack:
        """Put the line that made the running layer where the user's own call of it would stand."""
        found = runners.innermost_note(innermost_first)
        return stack if found is None else self._wired_at(stack, *found)

    def _wired_at(self, stack: Stack, depth: int, note: Note) -> Stack:
        """Put the noted line into the stack, above the `depth` innermost frames."""
        key = (stack, depth, note)
        if key not in self._wired:
            self._wired[key] = stack
            if note.is_current() and (source := self._source(note.code, note.offset, note.line)).code:
                source = replace(source, _wiring=Wiring.EARLIER if note.time < self._started else Wiring.IN_CHECK)
                position = len(stack.frames) - depth
                wired = self._wired[key] = Stack((*stack.frames[:position], source, *stack.frames[position:]))
                self._codes[wired] = self._codes.get(stack, [])
        return self._wired[key]

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(1)
        while frame is not self.base and frame is not None:
            yield frame
            frame = frame.f_back

    def _shown(self, places: Iterable[tuple[CodeType, int, int | None]]) -> list[Source]:
        return [self._source(*place) for place in places if not place[0].co_filename.startswith(OWN_FOLDER)]

    def _of_frames(self, frames: Sequence[FrameType]) -> Stack:
        """Give the stack of these frames. A frame is slow to work out its line, so it is asked only at a new place."""
        codes, sources = [frame.f_code for frame in frames], self._sources
        shown = [
            sources.get((id(code), frame.f_lasti)) or self._source(code, frame.f_lasti, frame.f_lineno)
            for frame, code in zip(frames, codes, strict=True)
            if not code.co_filename.startswith(OWN_FOLDER)
        ]
        return self._stack(shown, codes)

    def _stack(self, frames: list[Source], codes: list[CodeType]) -> Stack:
        """Give one object for one place, whichever of gradviz's own functions lie between its frames."""
        key = tuple(map(id, frames))
        if key not in self._by_frames:
            has_user = any(frame._is_user for frame in frames)
            self._by_frames[key] = Stack(tuple(frames) if has_user else (*self._caller, *frames))
        stack = self._by_frames[key]
        self._codes.setdefault(stack, []).extend(codes)
        return stack

    def _source(self, code: CodeType, offset: int, line: int | None) -> Source:
        key = (id(code), offset)
        if key not in self._sources:
            columns = _columns(code, offset) if is_user_file(code.co_filename) else None
            if line is None:
                line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
            function = code.co_qualname if is_top_level(code) else code.co_name
            self._sources[key] = self.source_at(code.co_filename, line or 0, function, columns)
        return self._sources[key]


def source_in(
    name: str, lines: Sequence[str], line: int, function: str = "", columns: tuple[int, int] | None = None
) -> Source:
    """A line of the user's code. `columns` are UTF-8 offsets, as Python reports them."""
    if not 0 < line <= len(lines):
        return Source(name, line, "", function)
    text = lines[line - 1]
    span = None
    if columns is not None:
        indent = len(text) - len(text.lstrip())
        start, end = (len(text.encode()[:column].decode(errors="ignore")) - indent for column in columns)
        end = min(end, len(text.strip()))
        span = (start, end) if 0 <= start < end else None
    # Masked now, because only the whole file tells whether a line lies inside a string.
    masked = masked_file(tuple(lines))
    context = (masked[line - 2] if line > 1 else "", masked[line - 1], masked[line] if line < len(lines) else "")
    return Source(name, line, text.strip(), function, _span=span, _context=context, _is_masked=True)


def _columns(code: CodeType, offset: int) -> tuple[int, int] | None:
    first, last, start, end = next(islice(code.co_positions(), max(offset, 0) // 2, None), (None,) * 4)
    if start is None or end is None:
        return None
    return start, end if first == last else sys.maxsize
