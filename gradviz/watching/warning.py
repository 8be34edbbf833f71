"""How a watcher warns."""

from __future__ import annotations

import sys
import warnings

from gradviz.record.source.files import nearest_user_frame


def warn(message: str) -> None:
    """Warn at the user's own line, however many of a library's frames lie between."""
    frame = nearest_user_frame(sys._getframe()) or sys._getframe()
    warnings.warn_explicit(message, RuntimeWarning, frame.f_code.co_filename, frame.f_lineno)
