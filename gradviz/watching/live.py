"""A watcher in a notebook: its plot, redrawn as the run goes on, and the widget of a bad step."""

from __future__ import annotations

import base64
import itertools
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gradviz.render.history import ABOUT

if TYPE_CHECKING:
    from gradviz.watching.bad_step import BadStep

# Drawing waits this many times as long as it last took, so that it costs the training next to nothing.
_PAUSE_FACTOR = 100
_LEAST_SECONDS = 1.0
_moments = itertools.count()  # orders events, which a clock may be too coarse for


@dataclass(slots=True)
class _Output:
    """A place in a cell's output that holds a plot."""

    cell: int  # the count of that run of the cell
    owner: int = -1  # the moment at which its plot was made
    last_used: int = -1
    name: str = field(default_factory=lambda: f"gradviz-watcher-{uuid.uuid4().hex}")


_outputs: list[_Output] = []  # those that appeared by themselves in the latest cell that had any


def _notebook() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def show_in_notebook(bad_step: BadStep) -> None:
    """Show the bad step's widget, which then stands in for the traceback."""
    if _notebook() is not None:
        bad_step.report._ipython_display_()
        bad_step._shorten_traceback()


class LivePlot:
    """A watcher's plot. It appears in each cell in which the watcher takes a sample, unless the user has placed it."""

    def __init__(self, draw: Callable[[], str]) -> None:
        self._draw = draw
        self._made = next(_moments)
        self._output: _Output | None = None
        self._is_placed = False
        self._is_stale = False
        self._next_time = 0.0

    def show(self, text: str) -> None:
        """Display the plot in the running cell, where it then stays. Outside a notebook, print the text."""
        if (shell := _notebook()) is None:
            print(text)
            return
        is_here = self._is_shown_in(shell.execution_count)
        if not is_here:
            self._output = _Output(shell.execution_count, self._made)
        self._is_placed = True
        self._publish(update=is_here)

    def html(self) -> str:
        """Draw the plot as an image element."""
        source = "data:image/svg+xml;base64," + base64.b64encode(self._draw().encode()).decode()
        return f'<img src="{source}" alt="{ABOUT}" style="max-width: 100%">'

    def note_sample(self) -> None:
        """Show a new sample: now, or with a later one or at the cell's end if the plot was drawn a moment ago."""
        if (shell := _notebook()) is None:
            return
        if not self._is_placed and not self._is_shown_in(shell.execution_count):
            self._appear(shell.execution_count)
        elif time.monotonic() >= self._next_time:
            self.refresh()
        elif not self._is_stale:
            self._is_stale = True
            shell.events.register("post_run_cell", self._catch_up)
        assert self._output is not None
        self._output.last_used = next(_moments)

    def refresh(self) -> None:
        """Redraw the plot now, if it is on show."""
        if self._output is not None and self._output.owner == self._made:
            self._publish(update=True)

    def _is_shown_in(self, cell: int) -> bool:
        return self._output is not None and (self._output.cell, self._output.owner) == (cell, self._made)

    def _appear(self, cell: int) -> None:
        """Take the place of a watcher that has rested since this one was made, as last epoch's has, or a new place."""
        _outputs[:] = (output for output in _outputs if output.cell == cell)
        free = next((output for output in _outputs if output.last_used < self._made), None)
        self._output = free or _Output(cell)
        self._output.owner = self._made
        if free is None:
            _outputs.append(self._output)
        self._publish(update=free is not None)

    def _catch_up(self, *_: object) -> None:
        self._is_stale = False
        _notebook().events.unregister("post_run_cell", self._catch_up)
        self.refresh()

    def _publish(self, update: bool) -> None:
        assert self._output is not None
        start = time.monotonic()
        data = {"text/html": self.html(), "text/plain": ABOUT}
        _notebook().display_pub.publish(data, transient={"display_id": self._output.name}, update=update)
        self._next_time = start + max(_PAUSE_FACTOR * (time.monotonic() - start), _LEAST_SECONDS)
