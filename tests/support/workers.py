"""Starting the processes of one PyTorch job, which talk over loopback."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack


def run_workers(program, folder, count, *arguments):
    """Run `program RANK FOLDER COUNT ...` once for each rank, and return what each wrote to FOLDER/RANK.json."""
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with ExitStack() as running:
        workers = []
        for rank in range(count):
            command = [sys.executable, program, str(rank), folder, str(count), *arguments]
            workers.append(running.enter_context(subprocess.Popen(command, env=environment)))
            running.callback(workers[-1].kill)
        assert [worker.wait(timeout=600) for worker in workers] == [0] * count
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
