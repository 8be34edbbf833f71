"""Running source text as `gradviz run --watch` runs a script, but in this process."""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gradviz
from gradviz.frontends.program import Program
from gradviz.watching.programs import watch_program

_FOLDER = tempfile.TemporaryDirectory(prefix="gradviz-watched-")
_NUMBERS = itertools.count()


@dataclass
class Outcome:
    names: dict
    steps: int | None = None  # how many were watched, if none went bad
    summary: str = ""
    bad_step: gradviz.BadStep | None = None

    @property
    def culprit(self):
        """The text of the line that the bad step's first finding names."""
        source = self.bad_step.report.findings[0].source
        return Path(source.file).read_text().splitlines()[source.line - 1].strip()


def _compiled(source):
    path = Path(_FOLDER.name, f"script_{next(_NUMBERS)}.py")
    path.write_text(source)
    return compile(source, str(path), "exec", dont_inherit=True)


def run_plain(source, names=None):
    """Run the source unwatched, and give its names. With `names`, it goes on among those, as a later cell does."""
    names = {"__name__": "__main__"} if names is None else names
    exec(_compiled(source), names)
    return names


def run_watched(source, names=None, wrt=None):
    """Run the source watched. `wrt` is an expression. Any exception but `BadStep` passes through."""
    names = {"__name__": "__main__"} if names is None else names
    program = Program(names, _compiled(source))
    try:
        watched = watch_program(program.for_real, wrt and program.defer(wrt, "--wrt"))
        return Outcome(names, watched.steps, watched.summary)
    except gradviz.BadStep as bad_step:
        return Outcome(names, bad_step=bad_step)
