"""One package per framework, behind `protocol`, and the recording machinery that they share."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import cast

from gradviz.backends.protocol import Backend

# A framework's import name, which is also that of its backend's package, and its name for people.
FRAMEWORKS = {"tensorflow": "TensorFlow", "torch": "PyTorch", "jax": "JAX"}


def backend_of(framework: str) -> Backend:
    return cast(Backend, import_module(f"{__name__}.{framework}"))


def awake_backends() -> list[Backend]:
    """Those whose framework the user has imported."""
    return [backend_of(framework) for framework in FRAMEWORKS if framework in sys.modules]
