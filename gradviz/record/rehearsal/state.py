"""A run after which the objects and the files that existed before it are as they were."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import numpy as np

from gradviz.record.cpython.patches import Patches
from gradviz.record.rehearsal.files import diversion
from gradviz.record.rehearsal.files.hold import FileHold
from gradviz.record.rehearsal.files.native_savers import NATIVE_SAVERS
from gradviz.record.rehearsal.files.outside import OUTSIDE_CALLS
from gradviz.record.rehearsal.files.python_calls import PYTHON_CALLS
from gradviz.record.rehearsal.objects.cell_names import CellNames, Shape
from gradviz.record.rehearsal.objects.reach import Code
from gradviz.record.rehearsal.objects.saved import SavedObjects
from gradviz.record.rehearsal.threads import Threads

TRAINED_ELSEWHERE = "Another thread took gradients: its training was not checked, stopped or put back."
_STILL_RUNNING = "A thread that the code started is still running, and what it does from now on is not held back."


class HostRandomness:
    """The state of Python's and NumPy's global generators."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)


class Rehearsal:
    """Keeps the objects and holds the files back. Enter it before the recorders, so that it puts things back last."""

    def __init__(self, roots: Sequence[object], halt: Callable[[str], NoReturn]) -> None:
        self.randomness = HostRandomness()
        self.objects = SavedObjects(("", root) for root in roots)
        self.threads = Threads()
        self.files = FileHold(self.threads, halt)
        self.notes: list[str] = []  # for the report: what was held back, and what could not be put back
        self.parameter_shapes: Collection[Shape] = ()  # of the run, once they are known
        self.afterwards = ExitStack()  # for repairs that putting the objects back must not undo
        self._cell_names = CellNames([root for root in roots if isinstance(root, Code)])
        self._patches = Patches()

    def __enter__(self) -> None:
        self._patches.enter_context(self.afterwards)
        self._patches.callback(self._put_back)
        self.threads.install(self._patches)
        self.objects.queues.watch(self._patches)
        self.files.install(self._patches, self.objects.handles)
        tables = PYTHON_CALLS, NATIVE_SAVERS, OUTSIDE_CALLS
        diversion.divert(self._patches, self.files, tables, self.objects.namespaces.values())
        # Last, since a diversion of one of these wrappers, which are new in each check, would be kept for ever.
        self.threads.watch_processes(self._patches)

    def __exit__(self, *exception: object) -> None:
        self._patches.close()

    def go_back_to(self, earlier: Rehearsal) -> None:
        """Start from the objects and the random draws that an earlier run started from."""
        self.objects.go_back_to(earlier.objects)
        earlier.randomness.restore()
        diversion.renew()

    def wait_for_threads(self) -> None:
        if not self.threads.settle():
            self.notes.append(_STILL_RUNNING)

    def on_pass_elsewhere(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a backward pass of a thread that is not recorded, and note that for the report."""
        if TRAINED_ELSEWHERE not in self.notes:
            self.notes.append(TRAINED_ELSEWHERE)
        return original(*args, **kwargs)

    def _put_back(self) -> None:
        self.randomness.restore()
        self.notes += [*self.files.notes, *self.objects.restore(), *self._cell_names.restore(self.parameter_shapes)]
