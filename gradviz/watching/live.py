"""A watcher in a notebook: its plot, redrawn as the run goes on, and the widget of a bad step."""

from __future__ import annotations

import base64
import sys
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradviz.report import Report

# Drawing waits this many times as long as it last took, so that it costs the training next to nothing.
_PAUSE_FACTOR = 100
_LEAST_SECONDS = 1.0
_ABOUT = "Gradient norms by layer and step"


def _notebook() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def show_in_notebook(report: Report) -> None:
    if _notebook() is not None:
        report._ipython_display_()


class LivePlot:
    def __init__(self, draw: Callable[[], str]) -> None:
        self._draw = draw
        self._display_id = f"gradviz-watcher-{uuid.uuid4().hex}"
        self._is_shown = False
        self._is_stale = False
        self._next_time = 0.0

    def show(self, text: str) -> None:
        if _notebook() is None:
            print(text)
        else:
            self._publish(update=False)
            self._is_shown = True

    def html(self) -> str:
        """Draw the plot as an image element."""
        source = "data:image/svg+xml;base64," + base64.b64encode(self._draw().encode()).decode()
        return f'<img src="{source}" alt="{_ABOUT}" style="max-width: 100%">'

    def refresh(self, at_once: bool = True) -> None:
        """Redraw the plot if it is on show. Unless `at_once`, that may wait for a later step or the cell's end."""
        if not self._is_shown:
            return
        if at_once or time.monotonic() >= self._next_time:
            self._publish(update=True)
        elif not self._is_stale:
            self._is_stale = True
            _notebook().events.register("post_run_cell", self._catch_up)

    def _catch_up(self, *_: object) -> None:
        self._is_stale = False
        _notebook().events.unregister("post_run_cell", self._catch_up)
        self._publish(update=True)

    def _publish(self, update: bool) -> None:
        start = time.monotonic()
        data = {"text/html": self.html(), "text/plain": _ABOUT}
        _notebook().display_pub.publish(data, transient={"display_id": self._display_id}, update=update)
        self._next_time = start + max(_PAUSE_FACTOR * (time.monotonic() - start), _LEAST_SECONDS)
