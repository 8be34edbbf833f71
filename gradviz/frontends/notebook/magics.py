"""`%gradcheck`, `%%gradcheck` and `%gradfix`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from IPython.core.error import UsageError as MagicUsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.utils.capture import capture_output

from gradviz.checking import check_target
from gradviz.errors import UsageError, WrongValueError
from gradviz.frontends.notebook.fix_cell import fix_cell
from gradviz.frontends.notebook.magic_code import MagicCode, compile_cell, compile_line
from gradviz.frontends.notebook.magic_line import MAGIC_FLAGS, MagicLine, parse_magic_line
from gradviz.frontends.program import Namespace, Program, from_the_users_code
from gradviz.render.export.saving import format_of
from gradviz.report import Report
from gradviz.watching.bad_step import BadStep
from gradviz.watching.programs import watch_program
from gradviz.widget.display import show
from gradviz.widget.progress import progress_line

# The variable that keeps a report if --save fails and -o names none.
FALLBACK_NAME = "_report"

HELP = """Find where a gradient is cut, or a NaN is born.

Usage:
  %gradcheck [options]              checks the cell that ran last
  %gradcheck [options] expression

  %%gradcheck [options]
  code

The loss is the last expression if it is a tensor, else the variable `loss` that the code assigns.
Code that differentiates by itself (a GradientTape, model.fit) is checked as it runs. New variables
stay defined; the objects and the files that existed before are put back as they were.
%gradfix then puts the fixed code into a new cell.

With --watch the code really trains, and nothing is put back but the first step that goes bad.

Options:
{options}

An EXPR is Python. It is evaluated after the code has run, and ends at the first space outside
brackets and quotes. `--` ends the options.

Examples:
  %gradcheck loss_fn(y, model(x, training=True))
  %gradcheck --wrt [encoder, decoder] -o report --save flow.svg train_step(batch)
""".format(options="\n".join(f"  {flag.name} {flag.value or ''}".ljust(18) + flag.help for flag in MAGIC_FLAGS))


@magics_class
class GradvizMagics(Magics):
    shell: Any
    _depth = 0

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def gradcheck(self, line: str, cell: str | None = None, local_ns: Namespace | None = None) -> object:
        __tracebackhide__ = True
        self._depth += 1
        try:
            return self._gradcheck(line, cell, local_ns)
        except UsageError as error:
            if self._depth > 1:  # the outer check must see that this is misuse, and not a failure of its code
                raise
            # IPython shows its own kind of error as one line, without a traceback.
            raise MagicUsageError(str(error)) from None
        except BaseException as error:  # of code that ran under --watch
            raise error.with_traceback(from_the_users_code(error))  # noqa: B904
        finally:
            self._depth -= 1

    gradcheck.__doc__ = HELP

    @no_var_expand
    @line_magic
    def gradfix(self, line: str) -> None:
        """Put the code with the last report's patch into a new cell below. No cell or file is changed.

        Usage:
          %gradfix [N]    N is the number of the finding (default 1)
        """
        try:
            text, message = fix_cell(line, Report._last)
        except UsageError as error:
            raise MagicUsageError(str(error)) from None
        if text is not None:
            self.shell.set_next_input(text)
        print(message)

    def _gradcheck(self, line: str, cell: str | None, local_ns: Namespace | None) -> object:
        parsed = parse_magic_line(line, has_code=cell is None)
        if parsed.wants_help:
            print(HELP)
            return None
        for path in parsed.request.save:
            format_of(path)  # the folder is left for later, since the code may make it
        if cell is None:
            code = compile_line(self.shell, line, parsed.code)
        elif parsed.code and not parsed.code.startswith("#"):
            raise WrongValueError(
                f"%%gradcheck takes only options on its own line: move {parsed.code!r} to the line below."
            )
        else:
            code = compile_cell(self.shell, line, cell)

        quietly = partial(_without_output, self.shell)
        program = Program(self._namespace(local_ns), code.statements, code.last_expression, quietly)
        if parsed.request.watch:
            return self._watch(program, parsed, code)
        target = program.repeated_target if code.repeats else program.target
        try:
            with progress_line() as progress:
                report = check_target(target, progress=progress, **parsed.request.check_keywords(program.defer))
        except UsageError as error:
            if code.repeats:
                raise type(error)(f"%gradcheck ran {code.repeats}, the cell that ran last. {error}") from None
            raise

        try:
            self._keep(report, parsed)
        finally:
            if not code.is_assigned:
                show(report)
        return report if code.is_assigned else None

    def _watch(self, program: Program, parsed: MagicLine, code: MagicCode) -> object:
        """Run the code for real and give its last value. A `BadStep` passes through, so that no later cell runs."""
        try:
            watched = watch_program(program.for_real, parsed.request.check_keywords(program.defer).get("wrt"))
        except BadStep as bad_step:
            try:
                self._keep(bad_step.report, parsed)
            except UsageError as error:  # a full disk must not hide the step
                bad_step.add_note(str(error))
            raise
        if parsed.keep_as:  # the report of an earlier run must not pass for this one's
            self.shell.user_ns[parsed.keep_as] = None
        print(watched.summary, file=sys.stdout if watched.steps else sys.stderr)
        return None if code.is_silenced else watched.value

    def _namespace(self, local_ns: Namespace | None) -> Namespace:
        """Merge locals and globals, because a lambda or a comprehension in the code would not see separate locals."""
        shell = self.shell
        if local_ns is None or local_ns is shell.user_global_ns:
            namespace: Namespace = shell.user_global_ns
            return namespace
        return {**shell.user_global_ns, **local_ns}

    def _keep(self, report: Report, parsed: MagicLine) -> None:
        """Put the report into the variable and the files that the options name."""
        if parsed.keep_as:
            self.shell.user_ns[parsed.keep_as] = report
        problems = []
        for path in parsed.request.save:
            try:
                report.save(path)
            except UsageError as error:
                problems.append(str(error))
        if problems:
            name = parsed.keep_as or FALLBACK_NAME
            self.shell.user_ns[name] = report
            raise WrongValueError(f"{' '.join(problems)} The report is kept: call {name}.save(...).")


@contextmanager
def _without_output(shell: Any) -> Iterator[None]:
    """Hide all that a rerun would add to the notebook: text, displays, and figures left for the next cell.

    Each `!command` is left out, since it has run once and cannot be taken back.
    """

    def figures() -> set[int]:
        pyplot = sys.modules.get("matplotlib.pyplot")
        return set(pyplot.get_fignums()) if pyplot else set()

    before = figures()
    try:
        with capture_output(), patch.object(shell, "system", lambda command: None):
            yield
    finally:
        for number in figures() - before:
            sys.modules["matplotlib.pyplot"].close(number)
