"""One package per framework. `record/backend.py` states what each must do, and this file finds them by name."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import cast

from gradviz.record import FRAMEWORKS
from gradviz.record.backend import Backend, Watching
from gradviz.record.cpython.imports import is_imported
from gradviz.record.unsupported import Unsupported
from gradviz.record.versions import is_too_old, refusal


@cache
def backend_of(framework: str) -> Backend:
    """Import the backend of an imported framework, given its import name. An unsupported version gets a stand-in.

    A backend looks up every private name of its framework when it is imported, so that import is the check.
    """
    if is_too_old(framework):
        return Unsupported(framework, refusal(framework, "it is too old"))
    try:
        return cast(Backend, import_module(f"{__name__}.{framework}"))
    except (ImportError, AttributeError, ValueError) as error:
        return Unsupported(framework, refusal(framework, str(error)))


def imported_backends() -> list[Backend]:
    """List the backends whose framework the user has imported. gradviz never imports one by itself."""
    return [backend_of(framework) for framework in FRAMEWORKS if is_imported(framework)]


def supported_frameworks() -> list[str]:
    """List the imported frameworks whose version is supported. No part of any other's backend may be imported."""
    return [name for name in filter(is_imported, FRAMEWORKS) if not isinstance(backend_of(name), Unsupported)]


def watching_of(framework: str) -> Watching:
    """Import the part of a backend that serves `watch`. Raise if the framework's version is not supported."""
    if isinstance(backend := backend_of(framework), Unsupported):
        backend.raise_refusal()
    return cast(Watching, import_module(f"{__name__}.{framework}.watching"))


def imported_watching() -> list[Watching]:
    """List that part of each backend that has one, or its stand-in, if the user has imported the framework."""
    found: list[Watching] = []
    for framework in filter(is_imported, FRAMEWORKS):
        if isinstance(backend := backend_of(framework), Unsupported):
            found.append(backend)
        elif _can_watch(framework):
            found.append(watching_of(framework))
    return found


@cache
def _can_watch(framework: str) -> bool:
    return find_spec(f"{__name__}.{framework}.watching") is not None
