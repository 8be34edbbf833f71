"""One run's hold on the file system, from the patching to the line in the report."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

from gradviz.listing import first_few
from gradviz.record.cpython.patches import Patches
from gradviz.record.rehearsal.files.access import Access, shown
from gradviz.record.rehearsal.files.databases import Databases
from gradviz.record.rehearsal.files.memory_maps import hold_back_maps
from gradviz.record.rehearsal.files.open_files import OpenFiles
from gradviz.record.rehearsal.objects.handles import Handles
from gradviz.record.rehearsal.threads import Threads

_MOST_PATHS = 3
_holds: list[FileHold] = []  # the one that is in force, if any


class FileHold:
    def __init__(self, threads: Threads, halt: Callable[[str], NoReturn]) -> None:
        self.access = Access(threads, halt)
        self.open_files = OpenFiles(self.access)
        self.databases = Databases(self.access, halt)
        self.has_started_process = False
        self.afterwards = ExitStack()  # runs before the new files are removed
        self.halt = halt
        self.notes: list[str] = []  # for the report, once the hold has ended

    @property
    def is_for_this_call(self) -> bool:
        return self.access.is_for_this_call

    def install(self, patches: Patches, handles: Handles) -> None:
        patches.callback(self._sweep, os.getcwd())
        patches.enter_context(self.afterwards)
        patches.callback(_holds.clear)
        _holds.append(self)
        self.open_files.hold_back(patches, handles.files)
        self.databases.hold_back(handles.connections)
        hold_back_maps(patches, self.access, handles.maps)

    def reword(self, error: OSError) -> None:
        """Let the error name the code's own path, and not its stand-in."""
        if isinstance(error.filename, str) and self.access.ledger.is_stand_in(error.filename):
            error.filename = shown(self.access.view.name_at(error.filename))

    def note_training(self) -> None:
        for path in self.access.staying.note_training():
            if path in self.access.ledger.stamps:
                self.access.alone(partial(self.access.ledger.announce, path, stays=False))

    def note_skipped_save(self, path: Any) -> None:
        self.access.hold_back(self.access.name_of(path) or str(path))

    def _sweep(self, first_folder: str) -> None:
        access, ledger = self.access, self.access.ledger
        changed_databases = self.databases.roll_back()
        self.open_files.let_go()
        going = [path for path in ledger.stamps if path not in ledger.staying]
        with suppress(OSError):
            os.chdir(first_folder)
        left = ledger.sweep()
        left += [path for path in access.of_users_threads if os.path.lexists(path)]
        left += changed_databases
        removed = [path for path in going if not os.path.lexists(path)]
        if held := [*access.view.held_back, *removed]:
            self.notes.append(f"Changes to files were held back: {_listed(held)}.")
        if left:
            self.notes.append(f"What another thread, a process or native code wrote is still there: {_listed(left)}.")
        if self.has_started_process:
            self.notes.append("The code started another process, and what that did was not put back.")


def _listed(paths: list[str]) -> str:
    """List paths for the report, where a folder stands for what is in it."""
    known = set(paths)
    outermost = dict.fromkeys(path for path in paths if os.path.dirname(path) not in known)
    return first_few([f"`{shown(path)}`" for path in outermost], _MOST_PATHS)


def _leave_to_parent() -> None:
    """Let a forked child, such as a data loader's worker, write for real, since it may outlive the check.

    It still reads what the checked code has written.
    """
    for hold in _holds:
        hold.access.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
