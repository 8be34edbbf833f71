"""The parent process of `gradviz run`. It starts the child, and reports from the journal if the child dies."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from gradviz.errors import WrongStateError, WrongValueError
from gradviz.frontends.cli.arguments import RunCommand
from gradviz.frontends.cli.death import describe_exit, last_own_line
from gradviz.frontends.cli.mailbox import Mailbox
from gradviz.frontends.cli.output import Status, present, tell
from gradviz.loading import load
from gradviz.paths import as_path, check_readable
from gradviz.render.export.saving import destination
from gradviz.trace.storage.journal import Journal, note_death

_SECONDS_TO_STOP = 2


def run(command: RunCommand) -> int:
    check_readable(as_path(command.script))
    with tempfile.TemporaryDirectory(prefix="gradviz-") as folder:
        mailbox = Mailbox(Path(folder))
        # Absolute, because the script may change the working folder.
        save = [os.path.abspath(destination(path)) for path in command.request.save]
        journal = os.path.abspath(as_path(command.request.keywords.get("journal", mailbox.journal)))
        if journal in save:
            raise WrongValueError("--journal and --save name the same file: give each its own.")
        Journal(journal).close()  # refuses a bad path now, and wipes the crash of an earlier run
        request = replace(command.request, save=save, keywords=command.request.keywords | {"journal": journal})
        mailbox.command.write_bytes(pickle.dumps(replace(command, request=request)))

        out = sys.stderr if command.diff else None
        # -P keeps the working folder off sys.path, where Python would not put it either.
        exit_code = _wait_for([sys.executable, "-P", "-m", "gradviz.frontends.cli.child", folder], out)

        # The child's exit code cannot be trusted: a script may call os._exit(0), and a framework may crash on exit.
        if mailbox.status.exists():
            if mailbox.diff.exists():
                sys.stdout.buffer.write(mailbox.diff.read_bytes())
            return int(mailbox.status.read_text())
        if exit_code == -signal.SIGINT:
            return Status.INTERRUPTED
        cause = describe_exit(exit_code)
        line = last_own_line(mailbox.fatal_traceback)
        if request.watch:  # no op is journaled at full speed
            tell(f"The process {cause}{f' at {line}' if line else ''}: leave out --watch to have the op named.")
            return Status.FINDINGS
        if not note_death(Path(journal), cause, line):
            raise WrongStateError(f"The check {cause} outside the script's own code: see any message above.")
        with redirect_stdout(out or sys.stdout):
            return present(load(journal), save)


def _wait_for(command_line: list[str], out: TextIO | None) -> int:
    """Run the child to its end, passing on signals, and give its exit code."""
    # The script inherits what Python would have given it, such as the pipe behind `<(command)`.
    child = subprocess.Popen(command_line, stdout=out, close_fds=False)
    # Passed on, so that `timeout 60 gradviz run ...` names the op that hung.
    previous = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    try:
        return child.wait()
    except KeyboardInterrupt:
        try:
            child.wait(_SECONDS_TO_STOP)  # the terminal has interrupted it too
        except subprocess.TimeoutExpired:
            child.terminate()
            child.wait()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
        child.kill()
