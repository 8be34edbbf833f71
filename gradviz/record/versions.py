"""The versions of each framework that were tested, and what is said of the others."""

from __future__ import annotations

import re
import sys
from importlib.util import find_spec
from typing import NamedTuple

from gradviz.record import FRAMEWORKS

Release = tuple[int, int]


class Tested(NamedTuple):
    distribution: str
    oldest: Release
    newest: Release


TESTED = {
    "tensorflow": Tested("tensorflow", (2, 18), (2, 22)),
    "torch": Tested("torch", (2, 8), (2, 16)),
    "jax": Tested("jax", (0, 10), (0, 12)),
    "pytensor": Tested("pytensor", (3, 0), (3, 4)),
    "paddle": Tested("paddlepaddle", (3, 3), (3, 3)),
}
# JAX's support for an accelerator is a package of its own, which must be upgraded with it: its module, and its extra.
_PLUGINS = {"jax": {"jax_cuda12_plugin": "cuda12", "jax_cuda13_plugin": "cuda13", "libtpu": "tpu"}}


def is_too_old(framework: str) -> bool:
    """Say whether the imported framework is older than any that was tested."""
    release = _release(framework)
    return release is not None and release < TESTED[framework].oldest


def note_if_newer(framework: str) -> str | None:
    """Give a sentence for the report if the imported framework is newer than any that was tested."""
    release, newest = _release(framework), TESTED[framework].newest
    if release is None or release <= newest:
        return None
    return f"{_named(framework)} is newer than {_dotted(newest)}, the last that this gradviz was tested with."


def refusal(framework: str, reason: str) -> str:
    """Word the refusal of the imported framework, with the command that installs a tested version."""
    distribution, oldest, (major, minor) = TESTED[framework]
    extras = ",".join(extra for module, extra in _PLUGINS.get(framework, {}).items() if find_spec(module))
    wanted = f"{distribution}{f'[{extras}]' if extras else ''}>={_dotted(oldest)},<{major}.{minor + 1}"
    return (
        f"gradviz cannot record {_named(framework)} ({reason}): "
        f'run pip install --upgrade "{wanted}", and restart Python.'
    )


def _release(framework: str) -> Release | None:
    """Read the version's first two numbers. None for a build from source that has none, or calls itself 0.0."""
    match = re.match(r"(\d+)\.(\d+)", _version(framework))
    release = (int(match[1]), int(match[2])) if match else (0, 0)
    return release if any(release) else None


def _version(framework: str) -> str:
    return str(getattr(sys.modules[framework], "__version__", ""))


def _named(framework: str) -> str:
    return f"{FRAMEWORKS[framework]} {_version(framework)}".rstrip()


def _dotted(release: Release) -> str:
    return ".".join(map(str, release))
