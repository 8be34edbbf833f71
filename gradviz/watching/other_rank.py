"""Runs a script, or `-m` and a module, as a further worker of a watched program. The first worker shows the report."""

from __future__ import annotations

import os
import runpy
import sys
from contextlib import suppress
from functools import partial

from gradviz.record.readings import StepCall
from gradviz.watching.bad_step import BadStep
from gradviz.watching.programs import watch_program


def main() -> None:
    if sys.argv[1] == "-m":
        sys.argv = sys.argv[2:]
        run = partial(runpy.run_module, sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = sys.argv[1:]
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        run = partial(runpy.run_path, sys.argv[0], run_name="__main__")
    with suppress(BadStep):  # the launcher kills all workers if one fails, perhaps before the report is written
        watch_program(StepCall(run))


if __name__ == "__main__":
    main()
