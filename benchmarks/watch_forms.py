"""Each form of watching against the same training alone. Name cases to run only those; --small only tries them.

The plain and the watched run are two processes that take turns, one step each, so that both meet the same machine and
the plain one has no hook of gradviz's. The 50 steps after the first two hold one that is sampled, as any 50 do.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

PROGRAM = str(Path(__file__).with_name("_training_in_turns.py").resolve())
WARM_UP, STEPS = 2, 50
UNDER_CLI = ("-m", "gradviz", "run", "--watch")
FROM_PYTHON = ("--watched",)


class Case(NamedTuple):
    """The second process has `before` ahead of the program, and `after` behind it."""

    form: str
    batch: int
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    keras_backend: str = "tensorflow"


CASES = {
    "torch": Case("torch", 4, UNDER_CLI),
    "torch-step": Case("torch", 4, after=FROM_PYTHON),
    "torch-compiled": Case("torch-compiled", 4, UNDER_CLI),
    "torch-resnet50": Case("torch-resnet", 1, UNDER_CLI),
    "lightning": Case("lightning", 4, after=FROM_PYTHON),
    "transformers": Case("transformers", 4, after=FROM_PYTHON),
    "tensorflow": Case("tensorflow", 4, UNDER_CLI),
    "tensorflow-traced": Case("tensorflow", 4, after=FROM_PYTHON),
    "tensorflow-resnet50": Case("resnet", 1, UNDER_CLI),
    "tensorflow-eager": Case("eager", 1, UNDER_CLI),
    "jax": Case("jax", 4, UNDER_CLI),
    "jax-without-loss": Case("jax-without-loss", 4, UNDER_CLI),
    "paddle": Case("paddle", 2, UNDER_CLI),
    "keras": Case("keras", 4, after=FROM_PYTHON),
    "keras-torch": Case("keras", 4, after=FROM_PYTHON, keras_backend="torch"),
    "keras-jax": Case("keras", 4, after=FROM_PYTHON, keras_backend="jax"),
    "noise": Case("torch", 4),  # both are plain
}


def take_turn(process):
    """Let the process run its next step, and give the CPU seconds that it took."""
    print(file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith("seconds "):
            return float(line.split()[1])
    raise SystemExit(f"{' '.join(process.args)} ended early.")


def measure(case, is_small):
    """Give the seconds of each step of the plain run, and of the watched one."""
    steps = WARM_UP + (3 if is_small else STEPS)
    program = [PROGRAM, case.form, str(steps), str(case.batch), *["--small"] * is_small]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # PyTorch's idle threads spin, and would count the watcher's time again.
    environment = (
        {"OMP_NUM_THREADS": "1"} | os.environ | {"KERAS_BACKEND": case.keras_backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    )
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        processes = [
            stack.enter_context(subprocess.Popen([sys.executable, *words], cwd=folder, env=environment, **pipes))
            for words in (program, [*case.before, *program, *case.after])
        ]
        rounds = [[take_turn(process) for process in processes] for _ in range(steps)]
        for process in processes:
            process.communicate()
            if process.returncode:
                raise SystemExit(f"{' '.join(process.args)} failed.")
    return zip(*rounds[WARM_UP:], strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    print(f"{'':20}{'plain step':>12}{'median step':>13}{'all steps':>11}")
    for name in given.cases or CASES:
        plain, watched = measure(CASES[name], given.small)
        median = statistics.median(each / base for base, each in zip(plain, watched, strict=True))
        base, total = statistics.median(plain), sum(watched) / sum(plain)
        print(f"{name:20}{base * 1e3:9.0f} ms{median:12.3f}×{total:10.3f}×", flush=True)


if __name__ == "__main__":
    main()
