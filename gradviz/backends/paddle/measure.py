"""A value's elements. They are copied to the host at once, since Paddle's ops may later overwrite them unseen."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.boundaries import Boundary
from gradviz.backends.paddle.internals import Tensor
from gradviz.record.log import OWN_TAPE, Value
from gradviz.trace.stats import Array, Stats

FRAMEWORK = "Paddle"
RECORDED = frozenset({OWN_TAPE})
_FLOATS = ("float", "bfloat", "complex")
_READ = paddle.Tensor.numpy  # as it is before any run has hooked it


@dataclass(slots=True, eq=False)
class Live:
    array: Array | None  # bfloat16 as float32; None if the tensor holds nothing, or the elements were let go
    dtype: str
    shape: tuple[int, ...]
    tensor: Tensor = None  # while the run lasts, and is not lean
    place: Any = None
    storage: int = 0
    epoch: int = 0  # how often the storage had been written
    requires_grad: bool = False
    hidden_by: Boundary | None = None  # it would require a gradient but for this
    from_gradient: bool = False  # computed from a gradient that has no graph
    weak: weakref.ref[Tensor] | None = None  # in place of `tensor`, in a lean run
    nbytes: int = 0  # of `array`
    _stats: Stats | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> Live:
        array = on_host(tensor)
        shape = tuple(tensor.shape) if array is None else array.shape
        place = None if array is None else tensor.place
        storage = internals.storage_of(tensor)
        live = cls(array, dtype_name(tensor), shape, tensor, place, storage, requires_grad=not tensor.stop_gradient)
        live.nbytes = 0 if array is None else array.nbytes
        return live

    def original(self) -> Any:
        """Give the code's tensor, for as long as the run goes on and the log or the code holds it. Else None."""
        return self.tensor if self.weak is None else self.weak()

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(_FLOATS)

    @property
    def stats(self) -> Stats | None:
        if self._stats is None and self.array is not None:
            self._stats = Stats.of(self.array)
        return self._stats

    def fresh_tensor(self) -> Any:
        """The same elements, with no history."""
        return paddle.Tensor() if self.array is None else to_tensor(self.array, self.dtype, self.place)


def is_tensor(candidate: object) -> bool:
    # type(), since isinstance would wake a lazy module through its __class__.
    return issubclass(type(candidate), paddle.Tensor)


def is_symbolic(candidate: object) -> bool:
    """Whether it is a value of a static program."""
    return issubclass(type(candidate), paddle.pir.Value)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def carries_gradient(tensor: Tensor) -> bool:
    return dtype_name(tensor).startswith(_FLOATS)


def as_numbers(array: Array) -> Array:
    """Convert bfloat16, whose bits Paddle hands NumPy as uint16, to float32."""
    return np.asarray(array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


def on_host(tensor: Tensor) -> Array | None:
    if not internals.has_elements(tensor):
        return None
    if tensor.is_sparse():
        return on_host(tensor.detach().to_dense())
    array: Array = _READ(tensor, False)
    if tensor.is_selected_rows():  # an embedding's sparse gradient lists a row once for each use
        rows, positions = np.unique(tensor.rows(), return_inverse=True)
        summed = np.zeros((len(rows), *array.shape[1:]), np.float64)
        np.add.at(summed, positions, as_numbers(array))
        return summed
    return as_numbers(array)


def to_tensor(array: Array, dtype: str, place: Any = None) -> Any:
    tensor = paddle.to_tensor(array, place=place)
    return tensor if dtype_name(tensor) == dtype else tensor.astype(dtype)


def measure(gradient: Tensor) -> Stats | None:
    array = None if gradient is None else on_host(gradient)
    return None if array is None else Stats.of(array).shrink()


def size_of(value: Value[Live]) -> int:
    return int(np.prod(value.live.shape))
