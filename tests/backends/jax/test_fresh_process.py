"""In a process of its own: with no other framework to import, in a notebook cell, and on several devices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ONLY_JAX = """
import sys

class Absent:
    def find_spec(self, name, *_):
        if name in {"tensorflow", "keras", "tf_keras", "torch", "paddle", "pytensor", "flax", "equinox", "optax"}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
"""
CELLS = '''
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
names = shell.user_ns

def run(cell):
    shell.run_cell(cell, store_history=True).raise_error()
    return names.get("r")

run("%load_ext gradviz")
report = run("""%%gradcheck -o r
import jax, jax.numpy as jnp
params = {"w": jnp.array([0.4, 1.3]), "b": jnp.array(0.5)}
def loss(params):
    return jnp.sum(jnp.round(params["w"]) * params["b"])
for _ in range(1000):
    params = jax.tree.map(jnp.subtract, params, jax.jit(jax.grad(loss))(params))
""")
assert (report.findings[0].source.line, report.findings[0].parameters, len(report.passes)) == (5, ("w",), 2), report
assert names["params"]["b"] == -1.5

for cell in ("%gradcheck -o r loss(params)", "%%gradcheck -o r\\nvalue = loss(params)\\nprint(float(value))\\nvalue"):
    report = run(cell)
    assert report.findings[0].parameters == ("w",) and report.parameters["b"].norm == 1, report
assert "<svg" in report.to_svg()

import gradviz, jax

try:
    gradviz.watch(jax.jit(jax.grad(jax.numpy.sqrt)))(0.0)
except gradviz.BadStep as bad_step:
    print("stopped at", bad_step.report.findings[0].kind)
'''
ON_DEVICES = """
import jax, jax.numpy as jnp, numpy as np, gradviz

def loss(w, x):
    return jnp.mean((jnp.log(x) @ w) ** 2)

rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,)), jax.P("rows"))
mapped = jax.pmap(lambda w, x: w - 0.1 * jax.lax.pmean(jax.grad(loss)(w, x), "i"), "i", donate_argnums=0)
sharded = jax.jit(lambda w, x: w - 0.1 * jax.grad(loss)(w, x), in_shardings=(None, rows))
good = np.arange(1, 25, dtype="float32").reshape(2, 4, 3) / 9
bad = np.where(good > 2.6, -1, good)
for step, start in ((mapped, np.ones((2, 3), "float32")), (sharded, np.ones(3, "float32"))):
    watcher, w = gradviz.watch(step), start
    try:
        for x in (good, good, bad):
            w = watcher(w, x)
    except gradviz.BadStep as bad_step:
        print("stopped at", bad_step.step, bad_step.report.nodes[bad_step.report.findings[0].node].op)
    np.testing.assert_allclose(w, step(step(start, good), good), rtol=1e-6)
    gradviz.check(step, w, good).assert_ok()
"""


def output_of(program, folder, **environment):
    (folder / "program.py").write_text(program)
    done = subprocess.run(
        [sys.executable, "program.py"], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_magics_and_watch_need_only_jax(tmp_path):
    assert "stopped at nonfinite_backward" in output_of(ONLY_JAX + CELLS, tmp_path)


@pytest.mark.slow
def test_check_and_watch_on_two_devices(tmp_path):
    assert output_of(ON_DEVICES, tmp_path, JAX_NUM_CPU_DEVICES="2") == "stopped at 2 log\n" * 2


def test_a_version_without_the_private_names_is_refused(tmp_path):
    program = """
import jax, gradviz
del jax._src.api._jvp
for attempt in (gradviz.check, lambda f, x: gradviz.watch(f)(x)):
    try:
        attempt(jax.numpy.sin, jax.numpy.ones(()))
    except RuntimeError as error:
        print(error)
"""
    assert output_of(program, tmp_path).count("cannot record JAX") == 2


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_four_devices(marks):
    tests = Path(__file__).with_name("on_four_devices.py")
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, "-p", "no:cacheprovider", str(tests)]
    done = subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
