"""What a pass leaves in the log beside its statistics. That must not grow with each micro-batch."""

from __future__ import annotations

from collections.abc import Mapping

from gradviz.backends.tensorflow.forward.capture import Capture
from gradviz.backends.tensorflow.log_types import TfHolder, TfPass, TfTensor
from gradviz.backends.tensorflow.measure import sample_tensors
from gradviz.trace.source import Stack


class Leftovers:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._latest: dict[Stack, TfPass] = {}  # from each place
        self._sampled: dict[TfHolder, list[TfPass]] = {}  # since the last update
        self._updates = 0

    def note_names(self, record: TfPass) -> None:
        """In a lean run, have the pass before this one forget the names that the code has bound anew since."""
        before, self._latest[record.stack] = self._latest.get(record.stack), record
        if before is None or not self._capture.keeper.is_lean:
            return
        sources = {id(holder.live) for holder in before.sources if not holder.is_variable}
        before.names = {
            name: thing
            for name, thing in before.names.items()
            if record.names.get(name) is thing or (sources and not sources.isdisjoint(map(id, _parts(thing))))
        }

    def note_gradients(self, record: TfPass, gradients: Mapping[TfHolder, TfTensor]) -> None:
        """Sample the gradients. Only the passes next to an update keep theirs, since no move is held against others."""
        if self._updates != len(self._capture.log.updates):
            self._sampled, self._updates = {}, len(self._capture.log.updates)
        record.samples.update(zip(gradients, sample_tensors(list(gradients.values())), strict=True))
        for holder in gradients:
            sampled = self._sampled.setdefault(holder, [])
            if len(sampled) > 1:
                del sampled.pop().samples[holder]
            sampled.append(record)


def _parts(thing: object) -> list[object]:
    """List the items of a list, a tuple or a dict, or else the thing itself."""
    if type(thing) is dict:
        return list(thing.values())
    return list(thing) if type(thing) is list or type(thing) is tuple else [thing]
