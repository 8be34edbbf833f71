"""A long check says how far it has come, and a short one says nothing. Here any check can count as long."""

import re
import subprocess
import sys

import pytest
from jupyter_client.manager import start_new_kernel

TRAINING = """
import torch

w = torch.nn.Parameter(torch.ones(3))
optimizer = torch.optim.SGD([w], 0.01)

def train():
    for number in range(100):
        (w * w).sum().backward()
        if number % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
"""
IMPATIENT = "import gradviz.record.progress\ngradviz.record.progress.QUIET_SECONDS = 0\n"
LAST = r"Looking for faults… \(2 updates, 8 backward passes, \d+ ops, \d+ s\)"


@pytest.mark.slow
def test_the_command_tells_it_on_stderr(tmp_path):
    (tmp_path / "train.py").write_text(f"{IMPATIENT}{TRAINING}train()")
    command = [sys.executable, "-m", "gradviz", "run", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("✓") and "gradviz: Running the code… (" in done.stderr
    assert re.search(LAST, done.stderr), done.stderr


def test_a_notebook_shows_one_line_that_goes_away():
    manager, client = start_new_kernel(startup_timeout=180)

    def shown(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=180)
        assert reply["content"]["status"] == "ok", reply["content"]
        ids = ((each, each["content"].get("transient", {}).get("display_id", "")) for each in messages)
        return [(each["msg_type"], each["content"]["data"]) for each, id_ in ids if id_.startswith("gradviz-progress")]

    try:
        shown(f"%load_ext gradviz\nimport gradviz\n{TRAINING}\noptimizer.step()")
        assert shown("report = gradviz.check(train)") == []
        shown(IMPATIENT)
        for cell in ("report = gradviz.check(train)", "report = %gradcheck train()"):
            kinds, data = zip(*shown(cell), strict=True)
            assert kinds[0] == "display_data" and set(kinds[1:]) == {"update_display_data"}
            assert re.fullmatch(LAST, data[-2]["text/plain"]) and data[-1] == {}
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
