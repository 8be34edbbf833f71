"""Telling the user's files and frames from the libraries'."""

from __future__ import annotations

import os
import sys
import sysconfig
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gradviz.paths import OWN_FOLDER, is_own_file
from gradviz.record import FRAMEWORKS

_PYTHON_FOLDER = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


@lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    if filename.startswith((OWN_FOLDER, _PYTHON_FOLDER, "<frozen")) or "__autograph_generated" in filename:
        return False
    return not any(folder in filename for folder in _PACKAGE_FOLDERS) and _in_framework(filename) is None


@lru_cache(maxsize=4096)
def _in_framework(filename: str) -> str | None:
    """The file's path from its framework's name on. A source build, or `pip --target`, may lie anywhere."""
    for name in (*FRAMEWORKS, "keras", "tf_keras"):
        folder, first_file = os.path.split(getattr(sys.modules.get(name), "__file__", None) or "")
        if first_file == "__init__.py" and filename.startswith(folder + os.sep):
            return name + filename.removeprefix(folder)
    return None


def nearest_user_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


class TopLevel(NamedTuple):
    """The statement of a script or a cell that is running."""

    filename: str
    line: int
    namespace: dict[str, Any]


def is_top_level(code: CodeType) -> bool:
    """Say whether it is a module's or a cell's own code. IPython 7 changes its `co_name`, to "<cell line: 3>"."""
    return code.co_qualname == "<module>"


def top_level_of(frame: FrameType | None) -> TopLevel | None:
    while frame is not None and not (is_top_level(frame.f_code) and is_user_file(frame.f_code.co_filename)):
        frame = frame.f_back
    return frame and TopLevel(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)


def calling_frame() -> FrameType | None:
    """The innermost frame that is neither gradviz's nor the standard library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def is_called_by_user() -> bool:
    frame = calling_frame()
    return frame is not None and is_user_file(frame.f_code.co_filename)


def _is_plumbing(filename: str) -> bool:
    is_standard = filename.startswith((_PYTHON_FOLDER, "<frozen")) and not any(f in filename for f in _PACKAGE_FOLDERS)
    return is_standard or is_own_file(filename)


def below_packages(filename: str) -> str:
    for folder in (*_PACKAGE_FOLDERS, _PYTHON_FOLDER):
        filename = filename.rpartition(folder)[2]
    return _in_framework(filename) or filename
