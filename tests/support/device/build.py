"""Compiles the test device against the installed PyTorch, once for each version of either."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("device.cpp")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradviz-tests"


def built_library():
    """The path of the shared library. Of several processes, one builds it and the others wait."""
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    library = CACHE / f"device-{torch.__version__}-{digest}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            # Under another name at first, so that an interrupted build leaves no half of a library.
            unfinished, installed = library.with_suffix(".part"), Path(torch.__file__).parent
            compiler = ["g++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{installed}/include"]
            linked = [f"-L{installed}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*compiler, SOURCE, *linked, "-o", unfinished], check=True)
            unfinished.rename(library)
    return library
