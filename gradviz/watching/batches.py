"""Keeping a batch as the step got it, since a step may take it apart, as in `batch.pop("labels")`."""

from __future__ import annotations

from collections.abc import Callable

from gradviz.record.rehearsal.objects.contents import own_state

_LEAVES = (str, bytes, int, float, type(None))


def keep_batch(batch: object) -> Callable[[], object]:
    """Give what puts back the batch's containers. The guard keeps the elements of its tensors."""
    restores, todo, seen = [], [batch], set[int]()
    while todo:
        part = todo.pop()
        if id(part) not in seen and not isinstance(part, _LEAVES):
            seen.add(id(part))
            restores.append(own_state(part))
            todo += part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ()
    return lambda: [restore() for restore in restores]
