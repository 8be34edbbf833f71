"""Calls that go past the view: to the network, a database or another process, or to a time after the check."""

from __future__ import annotations

import atexit  # noqa: F401  (no import hook sees a built-in module)
import logging
from typing import Any

from gradviz.record.rehearsal.files.diversion import Table
from gradviz.record.rehearsal.files.hold import FileHold
from gradviz.record.rehearsal.files.staying import is_importing
from gradviz.record.source.files import below_packages, calling_frame, is_called_by_user, is_user_file


def _requests(hold: FileHold, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    hold.access.staying.note_request()
    return original(*args, **kwargs)


def _starts_process(hold: FileHold, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Note a process that the user's code or a `!command` starts. Libraries' compilers and workers do not count."""
    frame = calling_frame()
    file = frame.f_code.co_filename if frame is not None else ""
    hold.has_started_process |= is_user_file(file) or below_packages(file).startswith(("IPython", "ipykernel"))
    return original(*args, **kwargs)


def _at_exit(hold: FileHold, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Drop a function that the user's code leaves for the end of the process, since it would save after the check."""
    return function if is_called_by_user() else original(function, *args, **kwargs)


def _adds_handler(hold: FileHold, original: Any, logger: Any, hdlr: Any) -> None:
    """Have a new file handler removed afterwards, since the real run adds its own. One from an import stays."""
    if isinstance(hdlr, logging.FileHandler) and hdlr not in logger.handlers and not is_importing():
        hold.afterwards.callback(hdlr.close)
        hold.afterwards.callback(logger.removeHandler, hdlr)
    original(logger, hdlr)


def _connects(hold: FileHold, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return hold.databases.connect(original, *args, **kwargs)


OUTSIDE_CALLS: Table = {
    "atexit": {"register": _at_exit},
    "logging": {"Logger.addHandler": _adds_handler},
    "urllib.request": {"OpenerDirector.open": _requests},
    "http.client": {"HTTPConnection.putrequest": _requests},
    "httpx": {"Client.send": _requests},
    "os": {"system": _starts_process},
    "subprocess": {"Popen.__init__": _starts_process},
    "multiprocessing.process": {"BaseProcess.start": _starts_process},
    "pexpect": {"spawn.__init__": _starts_process},
    "sqlite3": {"connect": _connects},
}
