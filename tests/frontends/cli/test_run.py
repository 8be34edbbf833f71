"""`gradviz run`, as a real process, on scripts that really fail."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import fatal_op

import gradviz
from gradviz.frontends.cli import main

GRADVIZ = str(Path(sys.executable).with_name("gradviz"))
PROLOGUE = "import os, sys, tensorflow as tf\nw = tf.Variable([1.0, 2.0], name='w')\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(script, *options):
    Path("train.py").write_text(script)
    return subprocess.run([GRADVIZ, "run", *options, "train.py"], capture_output=True, text=True)


def words(text):
    return " ".join(text.split())


def test_a_fault_is_printed_and_saved_where_asked():
    script = PROLOGUE + "os.chdir('..')\nsys.stdout = open(os.devnull, 'w')\nloss = tf.stop_gradient(w) * 2\n"
    result = run(script, "--wrt", "{'mine': w}", "--save", "flow.json")
    report = gradviz.load("flow.json")
    assert (result.returncode, result.stdout) == (1, f"{report}\n")
    finding = report.findings[0]
    assert (finding.kind, finding.source.line, finding.parameters) == ("stop_gradient", 5, ("mine",))


def test_frozen_is_checked_and_must_match():
    script = PROLOGUE + "loss = tf.reduce_sum(w * w)\n"
    result = run(script, "--frozen", "w")
    assert (result.returncode, "warning[leak]" in result.stdout) == (1, True)
    result = run(script, "--frozen", "v*")
    assert (result.returncode, "frozen names 'v*'" in result.stderr) == (2, True)


def test_a_script_runs_as_under_python():
    script = Path("données 模型/entraîne.py")
    script.parent.mkdir()
    script.with_name("neighbour.py").write_text("WORD = 'ü'")
    code = """\
import json, os, pickle, sys, neighbour
class Config: pass
def main():
    facts = [sys.argv, sys.path, __name__, __file__, __spec__, __package__, sorted(globals()), neighbour.WORD, "é"]
    print(json.dumps([*facts, sys.stdin.read(), type(pickle.loads(pickle.dumps(Config()))).__module__]))
    if os.environ.get("TRAIN"):
        import tensorflow as tf
        w = tf.Variable(1.0)
        for _ in range(3):
            with tf.GradientTape() as tape:
                cost = w * w
            w.assign_sub(0.1 * tape.gradient(cost, w))
if __name__ == "__main__":
    sys.exit(main())
print("unreachable")
"""
    script.write_bytes(code.replace("\n", "\r\n").encode("utf-8-sig"))
    command = [script, "--", "--steps", "x y", "-h"]
    given = {"input": "piped", "capture_output": True, "text": True}

    plain = subprocess.run([sys.executable, *command], **given)
    checked = subprocess.run([GRADVIZ, "run", "--steps", "9", *command], env=os.environ | {"TRAIN": "1"}, **given)

    assert checked.returncode == 0, checked.stderr
    assert json.loads(checked.stdout.splitlines()[0]) == json.loads(plain.stdout)
    assert "unreachable" not in checked.stdout


def test_a_failing_exit_fails_the_run_and_the_loss_is_still_checked():
    result = run(PROLOGUE + "loss = tf.reduce_sum(w)\nsys.exit('giving up')\n", "--save", "flow.json")
    assert result.returncode == 1
    assert "giving up\ngradviz: The script exited with status 1." in result.stderr
    report = gradviz.load("flow.json")
    assert (report.loss, report.ok, report.exception) == (3, False, "SystemExit: giving up")
    assert result.stdout.startswith("✗ The code raises SystemExit") and report.findings[0].source.line == 4


def test_an_exception_is_a_finding():
    result = run("import json\njson.loads('oops')\n")
    assert result.returncode == 1
    assert "JSONDecodeError" in result.stdout
    assert "train.py, line 2" in result.stdout


def test_an_op_that_dies_is_named_with_its_line():
    result = run(
        f"{PROLOGUE}{fatal_op.PREPARATION}h = w * 2\n{fatal_op.LINE}\n", "--journal", "crash", "--save", "crash.json"
    )
    assert result.returncode == 1
    assert f"killed by SIGXFSZ while `{fatal_op.OP}` was running" in words(result.stdout)
    for kept in ("crash", "crash.json"):
        report = gradviz.load(kept)
        assert result.stdout == f"{report}\n"
        assert (report.findings[0].kind, report.findings[0].source.code) == ("crash", fatal_op.LINE)


def test_a_segfault_in_a_derivative_is_placed_at_the_forward_op():
    script = """\
import ctypes
@tf.custom_gradient
def fragile(x):
    return x * 2, lambda dy: ctypes.string_at(0)
loss = tf.reduce_sum(fragile(w))
"""
    result = run(PROLOGUE + script)
    assert result.returncode == 1
    assert "SIGSEGV (a segmentation fault) while the derivative of" in words(result.stdout)
    assert "train.py, line 7" in result.stdout


def test_a_death_between_ops_is_placed_at_its_own_line():
    result = run(PROLOGUE + "h = tf.exp(w)\nimport ctypes\nctypes.string_at(0)\n")
    assert "after `Exp` had returned" in words(result.stdout)
    assert "train.py, line 5" in result.stdout


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ("os.abort()", "was killed by SIGABRT"),
        ("os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
        ("os._exit(0)", "ended abruptly with status 0"),
    ],
)
def test_a_silent_death_is_no_success(death, cause):
    result = run(f"import os\n{death}\n")
    assert result.returncode == 1
    assert cause in words(result.stdout)


@pytest.mark.parametrize(("sent", "status", "shown"), [(signal.SIGTERM, 1, "SIGTERM"), (signal.SIGINT, 130, "")])
def test_a_signal_ends_the_script_too(sent, status, shown):
    Path("train.py").write_text("import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(300)\n")
    with subprocess.Popen(
        [GRADVIZ, "run", "train.py"],
        stdout=subprocess.PIPE,
        text=True,
        # A test runner in the background ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as parent:
        child = int(parent.stdout.readline())
        parent.send_signal(sent)
        assert shown in parent.stdout.read()
    assert parent.returncode == status
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("x = 1\ndef f(:\n", [], "line 2 has a syntax error"),
        ("x = 1\n", [], "no op of a supported framework"),
        ("print('ran')\n", ["--allow", "typo"], "not a kind of finding"),
    ],
)
def test_misuse_that_the_child_finds_exits_2(script, options, message):
    result = run(script, *options)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "see gradviz --help"),
        ("train.py", "see gradviz --help"),
        ("run", "no script to check"),
        ("run missing.py", "no file missing.py"),
        ("run .", "is a folder"),
        ("run --verfy train.py", "did you mean --verify?"),
        ("run -o report train.py", "no option -o"),
        ("run --steps many train.py", "whole number"),
        ("run --save flow.png train.py", ".svg, .html, .json or .dot"),
        ("run --save missing/flow.svg train.py", "no folder missing"),
        ("run --journal train.py train.py", "not a journal"),
        ("run --journal a.json --save a.json train.py", "the same file"),
        ("show", "see gradviz show --help"),
        ("show train.py", "not a gradviz report"),
        ("show a.json b.svg", "takes one file"),
    ],
)
def test_misuse_gets_one_line_before_anything_runs(capfd, arguments, message):
    Path("train.py").write_text("print('ran')")
    assert main(arguments.split()) == 2
    shown = capfd.readouterr()
    assert (shown.out, shown.err.count("\n")) == ("", 1)
    assert message in shown.err
    assert os.listdir() == ["train.py"]


FIT = """\
import keras, numpy as np, sys
def root_loss(y, prediction):
    return keras.ops.square(prediction - keras.ops.sqrt(y))
x, y = np.ones((80, 2), "float32"), np.ones((80, 1), "float32")
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", root_loss)
model.fit(x, y, batch_size=8, verbose=0)
y[50] = float(os.environ["TARGET"])
model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
print("trained")
"""


def test_watch_stops_an_unchanged_fit_at_its_bad_step(monkeypatch):
    monkeypatch.setenv("TARGET", "-1")
    result = run("import os\n" + FIT, "--watch", "--save", "bad.json")
    report = gradviz.load("bad.json")
    assert (result.returncode, result.stdout) == (1, f"{report}\n"), result.stderr
    assert result.stdout.startswith("✗ Step 16: ") and report.findings[0].source.line == 4


def test_watch_lets_a_healthy_script_run_to_its_end(monkeypatch):
    monkeypatch.setenv("TARGET", "1")
    result = run("import os\n" + FIT, "--watch")
    assert (result.returncode, result.stdout) == (0, "trained\n") and "None of 20 steps" in result.stderr


@pytest.mark.parametrize(
    ("script", "options", "status", "message"),
    [
        ("print(1)", [], 2, "Nothing was watched"),
        ("1 / 0", [], 1, "ZeroDivisionError"),
        ("import os\nos.abort()", [], 1, "SIGABRT (an abort) at "),
        ("print(1)", ["--verify"], 2, "cannot be combined with --verify"),
    ],
)
def test_watch_with_nothing_to_watch(script, options, status, message):
    result = run(script, "--watch", *options)
    assert result.returncode == status and message in result.stderr


def test_watch_stops_a_scripts_own_loop():
    loop = """\
for i in range(20):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.math.log(w * abs(i - 7)))
    w.assign_add(0.1 * tape.gradient(loss, w))
"""
    result = run(PROLOGUE + loop, "--watch", "--wrt", "{'mine': w}")
    assert result.returncode == 1 and result.stdout.startswith("✗ Step 7: "), result.stderr
    assert "train.py, line 5" in result.stdout and "parameters: mine" in result.stdout
