"""An unsupported version is refused before it can train, and only to code that uses it. A newer one runs."""

import importlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import gradviz
from gradviz.backends import backend_of
from gradviz.record.versions import TESTED

# For each framework: a weight `w`, its value, and a training step that returns nothing.
PROGRAMS = {
    "tensorflow": """
import tensorflow as tf
w = tf.Variable(2.0)
value = lambda: float(w)
def step():
    with tf.GradientTape() as tape:
        loss = w * w
    w.assign_sub(0.1 * tape.gradient(loss, w))
""",
    "torch": """
import torch
w = torch.nn.Parameter(torch.tensor(2.0))
value = lambda: w.item()
def step():
    (w * w).backward()
    w.data -= 0.1 * w.grad
""",
    "jax": """
import jax
w = [jax.numpy.array(2.0)]
value = lambda: float(w[0])
def step():
    w[0] -= 0.1 * jax.grad(lambda w: w * w)(w[0])
""",
    "paddle": """
import paddle
w = paddle.create_parameter([], "float32", default_initializer=paddle.nn.initializer.Constant(2.0))
optimizer = paddle.optimizer.SGD(0.1, [w])
value = lambda: w.item()
def step():
    (w * w).backward()
    optimizer.step()
""",
    "pytensor": """
import pytensor
w = pytensor.shared(2.0)
value = lambda: float(w.get_value())
def step():
    pytensor.function([], updates={w: w - 0.1 * pytensor.grad(w * w, w)}, mode="FAST_COMPILE")()
""",
}
WAYS = pytest.mark.parametrize("run", [gradviz.check, lambda step: gradviz.watch(step)()], ids=["check", "watch"])


@pytest.fixture
def version(monkeypatch):
    """`version("torch", "2.1.0")` makes the installed framework give that version."""

    def claim(framework, number):
        monkeypatch.setattr(importlib.import_module(framework), "__version__", number)
        backend_of.cache_clear()

    yield claim
    backend_of.cache_clear()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Installs source as a library, into whose functions the search for names does not look."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    yield (folder / "some_library.py").write_text
    sys.modules.pop("some_library", None)


def defined(source, **names):
    exec(source, names)
    return names


@WAYS
@pytest.mark.parametrize("framework", PROGRAMS)
def test_code_that_names_it_is_refused_before_it_runs(framework, run, version, capsys):
    names = defined(PROGRAMS[framework])
    version(framework, "0.1.0")
    with pytest.raises(RuntimeError, match=rf'0\.1\.0 .* pip install --upgrade "{TESTED[framework].distribution}>='):
        run(lambda step=names["step"]: print("running") or step())
    assert (names["value"](), capsys.readouterr().out) == (2, "")


@WAYS
@pytest.mark.parametrize("framework", PROGRAMS)
def test_a_use_inside_a_library_is_stopped_before_it_trains(framework, run, version, library):
    library(PROGRAMS[framework])
    module = importlib.import_module("some_library")
    version(framework, "0.1.0")
    with pytest.raises(RuntimeError, match="cannot record"):
        run(module.step)
    assert module.value() == 2
    module.step()
    assert module.value() == pytest.approx(1.6)


@pytest.mark.parametrize(
    "source",
    [
        "from jax import grad\ndef step(): print('running'); grad(abs)(1.0)",
        "from jax.numpy import sin\ndef step(): print('running'); sin(1.0)",
        "import jax.numpy as jnp\ndef helper(): jnp.ones(1)\ndef step(): print('running'); helper()",
        "def step():\n print('running')\n import jax.numpy as jnp; jnp.ones(1)",
        "def step():\n print('running')\n from jax import vmap, grad\n return [grad(abs) for _ in 'a']",
    ],
)
def test_each_way_to_name_it_is_seen(source, version, capsys):
    version("jax", "0.7.2")
    with pytest.raises(RuntimeError, match=r"cannot record JAX 0\.7\.2"):
        gradviz.check(defined(source)["step"])
    assert capsys.readouterr().out == ""


def test_code_that_swallows_the_stop_is_refused_all_the_same(version, library):
    library(PROGRAMS["jax"])
    source = PROGRAMS["torch"] + "def both():\n step()\n try: hidden()\n except BaseException: pass\n return w * w"
    names = defined(source, hidden=importlib.import_module("some_library").step)
    version("jax", "0.7.2")
    with pytest.raises(RuntimeError, match="cannot record JAX"):
        gradviz.check(names["both"])
    assert names["value"]() == 2


@pytest.mark.parametrize(("used", "old"), [("tensorflow", "jax"), ("torch", "tensorflow"), ("tensorflow", "torch")])
def test_one_that_is_only_imported_is_not_in_the_way(used, old, version, library):
    library(PROGRAMS[old] + "step()")
    names = defined(f"{PROGRAMS[used]}import {old}\ndef outer():\n import {old}, some_library\n step()")
    version(old, "0.1.0")
    report = gradviz.check(names["outer"], wrt={"w": names["w"]})
    assert (report.ok, report.parameters["w"].norm, names["value"]()) == (True, 4, 2)
    watcher = gradviz.watch(names["outer"], wrt={"w": names["w"]}, every=1)
    watcher()
    assert watcher.history["w"] == ([0], [4]) and names["value"]() == pytest.approx(1.6)


def test_keras_on_an_old_tensorflow_is_refused(version):
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    version("tensorflow", "2.15.0")
    with pytest.raises(RuntimeError, match="cannot record TensorFlow"):
        gradviz.check(model, [[1.0]], [[1.0]])
    with pytest.raises(RuntimeError, match="cannot record TensorFlow"), gradviz.watch(model):
        pass


@pytest.mark.parametrize(("number", "is_noted"), [("2.99.0a0+git", True), ("2.16.9", False), ("0.0.0", False)])
def test_a_newer_version_runs_with_a_note(number, is_noted, version):
    names = defined(PROGRAMS["torch"])
    version("torch", number)
    version("jax", "9.0.0")
    report = gradviz.check(names["step"])
    assert report.ok and names["value"]() == 2
    notes = [sentence.partition(" is newer")[0] for sentence in report.unchecked if "is newer" in sentence]
    assert notes == [f"PyTorch {number}"] * is_noted


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        ("torch", "torch._C._storage_id"),
        pytest.param(
            "tensorflow", "sys.modules['tensorflow.python.eager.tape'].watch_variable", marks=pytest.mark.slow
        ),
        pytest.param("paddle", "paddle.base.core.has_custom_vjp", marks=pytest.mark.slow),
    ],
)
def test_a_missing_private_name_is_refused_by_name(framework, name):
    program = f"import sys, gradviz{PROGRAMS[framework]}del {name}\ngradviz.check(step)"
    last = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "cannot record" in last and name.rpartition(".")[2] in last and "pip install" in last


def test_a_backend_that_cannot_be_imported_does_not_hide_the_error_of_other_code():
    program = (
        f"import jax, gradviz{PROGRAMS['torch']}del jax._src.api._jvp\nprint(gradviz.check(lambda: w[9]).exception)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).startswith("IndexError")


def test_the_extras_begin_at_the_oldest_tested_version_and_have_no_end():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for framework, (distribution, (major, minor), _) in TESTED.items():
        assert project["optional-dependencies"][framework] == [f"{distribution}>={major}.{minor}"]
