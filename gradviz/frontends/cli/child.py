"""The child process of `gradviz run`. It runs the script as Python would, under a check."""

from __future__ import annotations

import builtins
import faulthandler
import io
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from gradviz.checking import check_target
from gradviz.errors import UsageError, WrongValueError
from gradviz.frontends.cli.arguments import RunCommand
from gradviz.frontends.cli.diffs import diff_of
from gradviz.frontends.cli.mailbox import Mailbox
from gradviz.frontends.cli.output import Status, complain, present, tell
from gradviz.frontends.options import Request
from gradviz.frontends.program import Namespace, Program, from_the_users_code
from gradviz.paths import as_path, cannot_read
from gradviz.record.failures import describe
from gradviz.record.source.frames import Stacks
from gradviz.report import Report
from gradviz.trace.model import Failure, FailureKind
from gradviz.watching.bad_step import BadStep
from gradviz.watching.programs import watch_program


class _Exit:
    """Catches `sys.exit` in the script, so that what ran up to there is still checked."""

    failure: Failure | None = None  # an exit with a status other than 0

    @contextmanager
    def caught(self) -> Iterator[None]:
        process = os.getpid()
        try:
            yield
        except SystemExit as request:
            if os.getpid() != process:  # a fork of the script's, which must not print a second report
                sys.stdout.flush()
                os._exit(request.code if isinstance(request.code, int) else int(request.code is not None))
            if request.code not in (None, 0):
                stack = Stacks(None).of_traceback(request.__traceback__)
                self.failure = Failure(FailureKind.CODE, describe(request), stack=stack)
                if not isinstance(request.code, int):
                    print(request.code, file=sys.stderr)
                tell(f"The script exited with status {request.code if isinstance(request.code, int) else 1}.")

    def add_to(self, report: Report) -> None:
        """Make a failing exit the report's exception, so that its text and its files agree with the exit status."""
        if self.failure is not None and report.exception is None:
            report._trace.failure = self.failure
            report._diagnose_again()


def _check(command: RunCommand, mailbox: Mailbox) -> Status:
    folder = Path.cwd()  # which the script may leave

    def conclude(report: Report) -> Status:
        status = present(report, command.request.save)
        if command.diff:
            mailbox.diff.write_bytes(diff_of(report, folder))
        return status

    script = os.path.abspath(as_path(command.script))
    code = _compile(script)
    script_exit = _Exit()
    program = Program(
        _set_up_main(script, command), code, quietly=_without_output, around_statements=script_exit.caught
    )
    if command.request.watch:
        status = _watch(program, command.request, conclude)
        return max(status, Status.FINDINGS) if script_exit.failure else status
    with _own_streams_afterwards():
        report = check_target(program.target, progress=tell, **command.request.check_keywords(program.defer))
    script_exit.add_to(report)
    return conclude(report)


def _watch(program: Program, request: Request, conclude: Callable[[Report], Status]) -> Status:
    """Run the script for real, and present its first bad step."""
    try:
        with _own_streams_afterwards():
            watched = watch_program(program.for_real, request.check_keywords(program.defer).get("wrt"))
    except UsageError:
        raise
    except BadStep as bad_step:
        return max(conclude(bad_step.report), Status.FINDINGS)
    except Exception as error:
        traceback.print_exception(error.with_traceback(from_the_users_code(error)))
        return Status.FINDINGS
    if not watched.steps:
        raise WrongValueError(watched.summary)
    tell(watched.summary)
    return Status.OK


def _compile(script: str) -> CodeType:
    try:
        # From bytes, so that Python itself deals with a BOM, a coding line and CRLF.
        return compile(Path(script).read_bytes(), script, "exec", dont_inherit=True)
    except OSError as error:
        raise cannot_read(Path(script), error) from None
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None)
        place = f"{script}, line {line}" if line else script
        problem = getattr(error, "msg", error)
        raise WrongValueError(f"{place} has a syntax error ({problem}), so nothing was run: correct it.") from None


def _set_up_main(script: str, command: RunCommand) -> Namespace:
    """Set up `__main__`, `sys.argv` and `sys.path` as Python does for a script, and give its globals."""
    module = ModuleType("__main__")
    loader = SourceFileLoader("__main__", script)
    vars(module).update(__file__=script, __loader__=loader, __cached__=None, __builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = module
    sys.argv = [command.script, *command.arguments]
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    return vars(module)


@contextmanager
def _own_streams_afterwards() -> Iterator[None]:
    """Put back stdout and stderr afterwards, so that a script's log file does not get the report."""
    streams = sys.stdout, sys.stderr
    try:
        yield
    finally:
        with suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        # A wrapper that the script put around a stream would close it on being collected.
        _replaced_streams.extend((sys.stdout, sys.stderr))
        sys.stdout, sys.stderr = streams


_replaced_streams: list[object] = []


@contextmanager
def _without_output() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def main(folder: str) -> None:
    mailbox = Mailbox(Path(folder))
    with mailbox.fatal_traceback.open("w") as fatal_traceback:
        faulthandler.enable(fatal_traceback, all_threads=False)
        try:
            status = _check(pickle.loads(mailbox.command.read_bytes()), mailbox)
        except UsageError as error:
            status = complain(error)
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        finally:
            faulthandler.disable()
    mailbox.status.write_text(str(status.value))


if __name__ == "__main__":
    main(sys.argv[1])
