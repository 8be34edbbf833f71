"""The variables of the user's running functions, for a watched step that has made its own model."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import FrameType

from gradviz.paths import is_own_file
from gradviz.record.source.files import is_user_file, nearest_user_frame


def names_on_stack() -> list[Mapping[str, object]]:
    """List the variables of the user's frames inside the watcher's call, outermost first."""
    names: list[Mapping[str, object]] = []
    frame: FrameType | None = nearest_user_frame(sys._getframe())
    while frame is not None and not is_own_file(frame.f_code.co_filename):
        if is_user_file(frame.f_code.co_filename):
            names.append(dict(frame.f_locals))
        frame = frame.f_back
    return names[::-1]
