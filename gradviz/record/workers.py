"""What a check among several processes raises in the code of a worker that is itself without fault."""

from __future__ import annotations


class OtherWorkerError(RuntimeError):
    """The checked code cannot go on here because of what happened on another worker."""
