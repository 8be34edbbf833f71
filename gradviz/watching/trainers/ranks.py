"""Watching the copies of a script that Lightning starts for its other devices.

The workers agree on each step, so one that was watched alone would wait for the others for ever.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from gradviz.record.cpython.imports import once_imported
from gradviz.record.cpython.patches import Patches

_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


def watch_other_ranks(patches: Patches) -> None:
    """Patch Lightning's launchers, whenever they are imported, to start each copy under a watcher."""

    def install(module: str) -> None:
        patches.wrap(sys.modules[module]._SubprocessScriptLauncher, "_call_children_scripts", _launch)

    for package in _PACKAGES:
        module = f"{package}.strategies.launchers.subprocess_script"
        patches.enter_context(once_imported(module, partial(install, module)))


def _launch(original: Callable[..., Any], /, *args: Any) -> Any:
    with Patches() as patches:
        patches.wrap(subprocess, "Popen", _start)
        return original(*args)


def _start(original: Callable[..., Any], command: list[str], /, **options: Any) -> Any:
    python, *words = command
    return original([python, "-m", "gradviz.watching.other_rank", *words], **options)
