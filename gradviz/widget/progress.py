"""A line that says what a check is busy with, and goes away when the check ends."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Give a function that shows a message under the running cell. Outside IPython it shows nothing."""
    line = _Line(sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None)
    try:
        yield line.show
    finally:
        line.end()


class _Line:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._display_id = f"gradviz-progress-{uuid.uuid4().hex}"
        self._is_shown = False

    def show(self, message: str) -> None:
        if hasattr(self._shell, "kernel"):
            self._publish({"text/plain": message})
        elif self._shell is not None:
            print(message, file=sys.stderr, flush=True)

    def end(self) -> None:
        """Remove the line, and show no other: a rerun has the widget's own progress."""
        if self._is_shown:
            self._publish({})
        self._shell = None

    def _publish(self, data: dict[str, str]) -> None:
        self._shell.display_pub.publish(data, transient={"display_id": self._display_id}, update=self._is_shown)
        self._is_shown = True
