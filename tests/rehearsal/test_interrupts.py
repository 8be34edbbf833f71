"""Nothing is lost when a check is interrupted, or its process is killed."""

import signal
import time
from pathlib import Path

import pytest
from support.outside import contents_of, run_python


@pytest.mark.parametrize(
    ("framework", "trials"),
    [("torch", 200), ("tensorflow", 100)]
    + [pytest.param(*each, marks=pytest.mark.slow) for each in (("jax", 60), ("paddle", 100), ("pytensor", 30))],
)
def test_interrupts_leave_no_mark(framework, trials, folder):
    done = run_python("-m", "rehearsal.interrupted", framework, trials, folder=folder)
    assert done.returncode == 0, done.stderr[-4000:]


KILLED = """
import os, shutil, signal, sys, torch, gradviz

class Fatal:
    def __reduce__(self):
        os.killpg(0, signal.SIGKILL)

def train():
    torch.ones(2, requires_grad=True).sum().backward()
    shutil.rmtree("runs/1")
    os.mkdir("runs/2")
    torch.save(torch.zeros(9), "runs/2/model.pt")
    with open("log.txt", "w") as log:
        log.write("bad"), log.flush()
        torch.save([torch.zeros(9), Fatal()], sys.argv[1])

os.setsid()
gradviz.check(train)
"""


@pytest.mark.parametrize("target", ["best.pt", "runs/2/half.pt"])
def test_a_kill_in_the_middle_of_a_save_loses_nothing(target, folder, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("temporary")
    Path("runs/1").mkdir(parents=True)
    for name in ("runs/1/model.pt", "best.pt", "log.txt"):
        Path(name).write_text("good")
    before = contents_of(folder)
    done = run_python("-c", KILLED, target, folder=folder, TMPDIR=str(temporary))
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert contents_of(folder).items() >= before.items()
    deadline = time.monotonic() + 30
    while list(temporary.glob("gradviz-*")) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert contents_of(folder) == before
    assert not list(temporary.glob("gradviz-*"))
