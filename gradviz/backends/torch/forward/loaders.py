"""A DataLoader's batch is an input, however many ops it took to fetch it."""

from __future__ import annotations

import weakref
from typing import Any

from gradviz.backends.torch import internals
from gradviz.backends.torch.forward.calls import tensors_in
from gradviz.backends.torch.forward.capture import Capture
from gradviz.record.cpython.patches import Patches


class Loaders:
    def __init__(self, capture: Capture, earlier: Loaders | None) -> None:
        self._capture = capture
        self.batches: dict[Any, list[Any]] = {}  # by iterator, for those from before the check
        self._new: weakref.WeakSet[Any] = weakref.WeakSet()
        # An iterator from before the check has moved on, so a second run gets the batches of the first.
        self._again = {iterator: iter(batches) for iterator, batches in earlier.batches.items()} if earlier else {}

    def install(self, patches: Patches) -> None:
        patches.wrap(internals.loader_iterator(), "__next__", self._next)
        patches.wrap(internals.loader_iterator(), "__init__", self._begin)

    def _begin(self, original: Any, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        self._new.add(iterator)
        return original(iterator, *args, **kwargs)

    def _next(self, original: Any, iterator: Any) -> Any:
        if iterator in self._again:
            return next(self._again[iterator])
        values = self._capture.values
        held = tensors_in(getattr(internals.dataset_of(iterator), "tensors", None))
        if any((value := values.known(tensor)) is not None and value.derived for tensor in held):
            return original(iterator)  # activations, whose way to the loss must be seen
        with self._capture.quietly():
            batch = original(iterator)
        if iterator not in self._new:
            self.batches.setdefault(iterator, []).append(batch)
        if values.older_than_exits is not None:
            values.older_than_exits.update(map(id, tensors_in(batch)))
        return batch
