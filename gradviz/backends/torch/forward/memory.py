"""Tensors change in place. This keeps what each recorded value was, and what the user's storages held at first."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.copies import host_copy, write_back
from gradviz.backends.torch.forward.calls import Call
from gradviz.backends.torch.shard_internals import local_part
from gradviz.record.log import Holder, Step, Value
from gradviz.trace.model import Scope
from gradviz.trace.source import NO_STACK, Stack
from gradviz.trace.stats import Array, Stats

# Copies that no write forces: they let a rerun use the weights and the batch that the check saw.
_SPARE_COPIES = 2**30  # bytes in all
_LARGEST_SPARE_INPUT = 2**25  # bytes; more is likely a whole data set, of which the code reads a slice


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """A stretch of code in which autograd was switched off."""

    op: str
    stack: Stack | None
    scope: Scope | None = None
    label: str = ""


@dataclass(slots=True, eq=False)
class Edit:
    """An in-place write. One that an optimizer makes has no step."""

    name: str
    stack: Stack
    step: Step[Live, Call | None] | None = None


class Live:
    """A tensor as it was when it became a value."""

    __slots__ = (
        "array", "data", "device", "edit", "epoch", "from_gradient", "hidden_by", "memory", "requires_grad", "stats",
        "tensor", "weak",
    )  # fmt: skip

    def __init__(self, tensor: Tensor, memory: Memory) -> None:
        self.tensor = tensor  # the user's object, with its graph; dropped when the run ends or turns lean
        self.weak: weakref.ref[Tensor] | None = None  # in its place, in a lean run
        self.data: Tensor = None  # set once `tensor` may no longer hold these elements
        self.device: Any = None  # where the tensor was, if `data` is a copy on the host or has only its form
        self.array: Array | None = None  # a copy of the elements, which stands in for `data` until that is needed
        self.memory = memory
        self.epoch = memory.epoch
        self.requires_grad: bool = tensor.requires_grad
        self.hidden_by: Region | None = None  # the region without which it would require a gradient
        self.from_gradient = False
        self.edit: tuple[Edit, int | None] | None = None  # what overwrote it, and the version that it had
        self.stats: Stats | None = None

    def original(self) -> Tensor | None:
        """Return the user's object, for as long as the run goes on and the log or the code holds it."""
        return self.tensor if self.weak is None else self.weak()

    def elements(self) -> Tensor:
        """Return the elements on the tensor's own device. Those that are kept on the host are sent there anew."""
        return self.stored() if self.device is None or self.data.is_meta else self.data.to(self.device)

    def stored(self) -> Tensor:
        """Return the elements wherever they are kept, to be read and not computed with."""
        if self.data is None and self.array is not None:
            self.data = torch.from_numpy(self.array)
        return self.tensor.detach() if self.data is None else self.data

    def usable(self) -> Tensor:
        """Return the elements as a tensor that autograd may save."""
        data = self.elements()
        return data.clone() if data.is_inference() else data


class Memory:
    """One storage, which views and detached tensors share."""

    __slots__ = ("epoch", "holder", "is_dirty", "is_kept", "readers", "saved", "stack", "storage", "weak", "writer")

    def __init__(self, storage: Any, is_kept: bool) -> None:
        # The tensor itself, where it has no storage. None for a result that nothing has touched: few ever are.
        self.storage = storage
        self.weak: weakref.ref[Any] | None = None  # in its place, in a lean run
        self.is_kept = is_kept  # its contents are put back after the run
        self.saved: Any = None
        self.is_dirty = False
        self.epoch = 0  # how often it has been written
        self.readers: list[Value[Live, Call | None]] = []  # the values whose elements it holds now
        self.writer: Value[Live, Call | None] | None = None  # the result of the last write
        self.stack = NO_STACK  # of the last write
        self.holder: Holder[Live, Call | None] | None = None

    @property
    def size(self) -> int:
        return 0 if isinstance(self.storage, torch.Tensor) else int(self.storage.nbytes())

    def save(self) -> None:
        self.tighten()
        if self.saved is None:
            self.saved = self.storage.clone() if isinstance(self.storage, torch.Tensor) else host_copy(self.storage)

    def tighten(self) -> None:
        """Hold the storage again, since its contents must be put back."""
        if self.storage is None and self.weak is not None:
            self.storage = self.weak()

    def put_back(self, contents: Any) -> None:
        if isinstance(self.storage, torch.Tensor):
            self.storage.copy_(contents)
        else:
            write_back(self.storage, contents)

    def detach_readers(self) -> None:
        """Give each value that lives here, and is not gone, a copy of its own."""
        readers, self.readers = [value for value in self.readers if not value.is_gone], []
        if not readers:
            return
        olds = [value.live.elements() for value in readers]
        storage = olds[0].untyped_storage() if self.storage is None else self.storage
        copy = None if self.is_dirty else self.saved
        if isinstance(storage, torch.Tensor):
            copy = None
        elif copy is None and sum(old.nbytes for old in olds) >= storage.nbytes() > 0:
            copy = host_copy(storage) if self.is_kept else storage.clone()
        for value, old in zip(readers, olds, strict=True):
            is_plain = copy is not None and not (old.is_conj() or old.is_neg() or old.is_quantized)
            # No mode sees `set_`, by which `torch.load` gives a new tensor another storage.
            is_plain = is_plain and old.untyped_storage().data_ptr() == storage.data_ptr()
            data = value.live.data = _view_like(old, copy) if is_plain else old.clone()
            value.live.device = None if data.device == old.device else old.device


def _view_like(tensor: Tensor, storage: Any) -> Tensor:
    return tensor.new_empty(0, device=storage.device).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


class Memories:
    def __init__(self) -> None:
        self._known: dict[int, Memory] = {}
        self._born: set[int] = set()  # the storages that unrecorded ops made
        self._spare = _SPARE_COPIES
        self.before_overwriting: Callable[[list[Value[Live, Call | None]]], None] = lambda readers: None

    def of(self, tensor: Tensor) -> Memory:
        key = internals.storage_key(tensor := local_part(tensor))
        memory = self._known.get(key or id(tensor))
        if memory is None:
            memory = self._known[key or id(tensor)] = Memory(tensor.untyped_storage() if key else tensor, False)
            if (key or id(tensor)) not in self._born:
                self.keep(memory, tensor)
        elif memory.storage is None and memory.weak is None:
            memory.storage = tensor.untyped_storage()
        return memory

    def of_result(self, tensor: Tensor) -> Memory:
        """Find the memory of an op's result.

        A storage that first appears here was made by the run, and is not saved.
        """
        key = internals.storage_key(tensor := local_part(tensor))
        memory = self._known.get(key or id(tensor))
        if memory is None:
            memory = self._known[key or id(tensor)] = Memory(None if key else tensor, False)
        return memory

    def loosen(self, tensor: Tensor) -> None:
        """Know the tensor's storage only for as long as someone holds it, unless it is a weight's or was written."""
        key = internals.storage_key(tensor := local_part(tensor))
        memory = self._known.get(key) if key else None
        if key and memory is not None and memory.holder is None and not (memory.is_kept and memory.is_dirty):
            memory.weak = memory.weak or weakref.ref(tensor.untyped_storage(), partial(self._forget, key, memory))
            memory.storage = None

    def _forget(self, key: int, memory: Memory, _: object) -> None:
        """Drop a storage that is being freed, since the next one may get its key."""
        if self._known.get(key) is memory:
            del self._known[key]
            self._spare += 0 if memory.saved is None else memory.saved.nbytes()
            memory.saved = memory.weak = None

    def is_new(self, tensor: Tensor) -> bool:
        """Say whether the run made the tensor, and nothing has been done with it that must be undone."""
        key = internals.storage_key(tensor := local_part(tensor)) or id(tensor)
        return not self._known[key].is_kept if key in self._known else key in self._born

    def note_born(self, results: list[Tensor], sources: list[Tensor]) -> None:
        """Note the storages that an unrecorded op made, so that they are not taken for the user's state."""
        results, sources = ([*map(local_part, tensors)] for tensors in (results, sources))
        shared = {internals.storage_key(tensor) or id(tensor) for tensor in sources}
        self._born.update({internals.storage_key(tensor) or id(tensor) for tensor in results} - shared)

    def keep(self, memory: Memory, tensor: Tensor) -> None:
        """Mark a memory to be put back after the run, and copy it now if the budget allows."""
        if memory.is_kept or tensor.is_meta:
            return
        memory.tighten()
        memory.is_kept = True
        memory.is_dirty = False
        size = memory.size
        if 0 < size <= self._spare and (size <= _LARGEST_SPARE_INPUT or isinstance(tensor, torch.nn.Parameter)):
            self._spare -= size
            with internals.unseen():
                memory.save()

    def before_write(self, tensor: Tensor, edit: Edit) -> Memory | None:
        """Save what a write will destroy, and return the memory. None for scratch space that no value lives in."""
        key = internals.storage_key(tensor := local_part(tensor)) or id(tensor)
        if key in self._born and key not in self._known:
            return None
        memory = self.of(tensor)
        for value in memory.readers:
            value.live.edit = edit, internals.version_of(tensor if (own := value.live.original()) is None else own)
        self.before_unseen_writes(memory)
        memory.epoch += 1
        memory.writer = None
        memory.stack = edit.stack
        return memory

    def before_unseen_writes(self, memory: Memory) -> None:
        with internals.unseen(), torch.no_grad():
            self.before_overwriting(memory.readers)
            if memory.is_kept:
                memory.save()
            memory.detach_readers()
        memory.is_dirty = True

    def settle(self) -> None:
        """Copy the values that live in the user's storages, which will be put back and then trained further."""
        self.before_overwriting = lambda readers: None
        for memory in self._saved():
            memory.readers = [value for value in memory.readers if value.live.array is None]
            memory.detach_readers()

    def _saved(self) -> list[Memory]:
        """List the memories that have a copy, and hold their storages from now on."""
        for memory in list(self._known.values()):
            if memory.saved is not None:
                memory.tighten()
        return [memory for memory in list(self._known.values()) if memory.saved is not None]

    def expect_unseen_writes(self) -> None:
        for memory in self._saved():
            if memory.is_kept:
                self.before_unseen_writes(memory)

    def restore(self) -> None:
        """Put back every saved storage, also if no op wrote to it: NumPy or the user's own kernel may have."""
        for memory in self._saved():
            memory.put_back(memory.saved)

    def go_back_to(self, earlier: Memories) -> None:
        """Give each storage the contents that it had when the earlier run began."""
        for key, theirs in earlier._known.items():
            if theirs.saved is not None:
                ours = self._known[key] = Memory(theirs.storage, True)
                self.before_unseen_writes(ours)
                ours.put_back(theirs.saved)

    def keep_only_saved(self) -> None:
        self._known = {key: memory for key, memory in list(self._known.items()) if memory.saved is not None}
        self._born = set()

    def clear(self) -> None:
        known, self._known = self._known, {}
        for memory in known.values():
            memory.saved = memory.storage = None
