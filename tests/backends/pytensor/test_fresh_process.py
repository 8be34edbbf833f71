"""In a process of its own: with no other framework, no compiler and PyTensor's default settings."""

import os
import subprocess
import sys

import gradviz

ONLY_PYTENSOR = """
import sys

class Absent:
    def find_spec(self, name, *_):
        if name in {"tensorflow", "keras", "torch", "jax", "paddle", "numba"}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
import numpy as np, pytensor, pytensor.tensor as pt, gradviz
w = pytensor.shared(np.array([0.0, 1.3]), name="w")
"""


def run(program, folder):
    (folder / "program.py").write_text(ONLY_PYTENSOR + program)
    environment = os.environ | {"PATH": str(folder), "PYTENSOR_FLAGS": f"base_compiledir={folder}"}
    return subprocess.run([sys.executable, "program.py"], cwd=folder, env=environment, capture_output=True, text=True)


def test_nothing_else_is_needed(tmp_path):
    program = """
assert not pytensor.config.cxx
states = pytensor.scan(lambda h: pt.sqrt(h * w), outputs_info=pt.ones(2), n_steps=3, return_updates=False)
report = gradviz.check(pt.special.softmax(states, axis=1)[-1, 0], verify=True)
print(report.findings[0].kind, report.unchecked, "<svg" in report.to_svg())
"""
    done = run(program, tmp_path)
    assert done.stdout == "nonfinite_backward [] True\n", done.stderr


def test_the_journal_names_the_op_that_killed_the_process(tmp_path):
    program = """
import os

@pytensor.wrap_py([pt.dvector], [pt.dvector])
def fatal(x):
    os._exit(9)

gradviz.check(fatal(pt.tanh(w)).sum(), journal="journal")
"""
    assert run(program, tmp_path).returncode == 9
    [finding] = gradviz.load(tmp_path / "journal").findings
    assert finding.kind == "crash" and "fatal(pt.tanh(w))" in finding.source.code


def test_a_version_without_the_needed_names_is_refused(tmp_path):
    done = run("del pytensor.gradient.pushforward\ngradviz.check(w.sum())", tmp_path)
    assert "cannot record PyTensor" in done.stderr and "pytensor>=3.0" in done.stderr
