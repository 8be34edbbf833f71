"""Blocks under `recompute`. A check runs such a block once, so autograd would keep all that it saves inside."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.log_types import LiveStep, LiveValue
from gradviz.record.keeping.keeper import Keeper


@dataclass(slots=True, eq=False)
class _Saved:
    """What autograd saved for a derivative: a tensor, or else the value of the log that has the same elements."""

    tensor: Tensor
    value: LiveValue | None = None
    entries: list[Tensor] = field(default_factory=list)  # of its block, from which the value can be computed again


class RecomputedBlocks:
    """In a lean run, autograd saves values of the log inside a block, and these are recalled in the backward pass."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._start: int | None = None  # of the outermost running block, in the log
        self._entries: list[Tensor] = []
        self._new: list[_Saved] = []

    @contextmanager
    def inside(self) -> Iterator[None]:
        if self._start is not None or not self._keeper.is_lean:
            yield
            return
        self._start, self._entries = len(self._keeper.log.steps), []
        try:
            with paddle.autograd.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._start, self._entries, self._new = None, [], []

    def note_op(self, step: LiveStep) -> None:
        """Replace what autograd has saved for this op, where it is a value that was computed in the block."""
        if self._start is None:
            return
        inside = []
        for value in (*step.inputs, *step.outputs):
            tensor = value.live.original()
            if value.step.position < self._start or self._keeper.recall.is_anchor(value):
                self._entries.append(tensor)
            elif tensor is not None and not step.in_place:
                inside.append((value, tensor))
        new, self._new = self._new, []
        for saved in new:
            if same := [value for value, tensor in inside if _is_same(saved.tensor, tensor)]:
                saved.tensor, saved.value, saved.entries = None, same[0], self._entries

    def _pack(self, tensor: Tensor) -> _Saved:
        self._new.append(saved := _Saved(tensor.detach()))
        return saved

    def _unpack(self, saved: _Saved) -> Any:
        if saved.value is None:
            return saved.tensor
        self._keeper.recall.bring_back_in_turn([saved.value])
        return saved.value.live.fresh_tensor()


def _is_same(saved: Tensor, tensor: Tensor) -> bool:
    """Say whether both are the same elements in the same memory, laid out as a fresh tensor's would be."""
    if not all(each.is_dense() and internals.has_elements(each) and each.is_contiguous() for each in (saved, tensor)):
        return False
    return (saved.data_ptr(), saved.shape, saved.dtype) == (tensor.data_ptr(), tensor.shape, tensor.dtype)
