"""The gradients inside a reentrant checkpoint, whose ops have no autograd nodes that could be watched."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.backward.observer import Observer
from gradviz.backends.torch.backward.replay import Replay
from gradviz.backends.torch.forward.calls import plain_autograd
from gradviz.backends.torch.forward.capture import Capture
from gradviz.backends.torch.log_types import TorchGradients, TorchHolder, TorchPass, TorchValue
from gradviz.record.edits import Edits
from gradviz.record.log import Gradients, ancestry
from gradviz.trace.roles import Role


class Checkpoints:
    """When a gradient arrives at a block, builds that block's graph from the log and differentiates it.

    One block at a time needs no more memory than the checkpoint's own recomputation.
    """

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.are_used = False
        self.incomplete: set[TorchGradients] = set()  # of the passes in which a block could not be looked into

    def watch(self, start: int, results: Sequence[Tensor]) -> None:
        """Hook a block that began at this position of the log, given the tensors that it returned with a graph."""
        known = self._capture.values.known
        if outputs := {each.output_nr: value for each in results if (value := known(each))}:
            self._capture.observer.before(results[0].grad_fn, partial(self._look_inside, start, outputs))

    def read_twice(self, record: TorchPass) -> set[TorchHolder]:
        """List the sources whose gradient may come in parts, since each checkpoint takes a pass of its own."""
        if not self.are_used:
            return set()
        steps = {value.step for value in ancestry(record.roots, ends_at=lambda step: step.role is Role.STOP)}
        uses = Counter(value.holder for step in steps for value in step.inputs)
        return {holder for holder, count in uses.items() if holder is not None and count > 1}

    def _look_inside(
        self, start: int, outputs: dict[int, TorchValue], seen: TorchGradients, arriving: Sequence[Tensor | None]
    ) -> None:
        seeds = {v: arriving[n] for n, v in outputs.items() if arriving[n] is not None and v.live.requires_grad}
        try:
            with internals.unseen(), plain_autograd():
                seen.fill_in(self._gradients(start, seeds))
        except Exception:  # if it is a derivative's, the checkpoint's own pass is about to raise it too
            self.incomplete.add(seen)
        self._capture.keeper.recall.forget()

    def _gradients(self, start: int, seeds: dict[TorchValue, Tensor | None]) -> TorchGradients:
        inside, capture = Gradients(), self._capture
        behind = ancestry(seeds, ends_at=lambda step: step.position < start)
        entries = [v for v in behind if v.live.requires_grad and (v.step.position < start or v.holder is not None)]
        with closing(Observer()) as observer:
            replay = Replay(capture.keeper, observer, Edits(), {}, since=start)
            roots = replay.build(list(seeds), entries)
            starts = [(root, seed) for root, seed in zip(roots, seeds.values(), strict=True) if root.requires_grad]
            sources = [source for source in map(replay.source, entries) if source is not None]
            if starts and sources:
                with observer.watching(inside, is_partial=True):
                    roots, given = map(list, zip(*starts, strict=True))
                    torch.autograd.grad(roots, sources, given, allow_unused=True)
        return inside
