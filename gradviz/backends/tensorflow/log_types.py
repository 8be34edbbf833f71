"""The log's classes, with the types that this backend keeps in them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradviz.record.log import Gradients, Holder, Log, PassRecord, Step, Value
from gradviz.trace.stats import Stats

# TensorFlow ships no types, so these two only name what is meant.
TfTensor: TypeAlias = Any
TfVariable: TypeAlias = Any

Attrs: TypeAlias = tuple[Any, ...] | None  # an op's attributes: a name, its value, the next name, and so on


@dataclass(slots=True)
class Call:
    """An op as a tape records it. A loose one has values in place of tensors: read it through `with_tensors`."""

    op: str
    inputs: list[TfTensor]
    attrs: Attrs
    outputs: list[TfTensor]
    backward: Callable[..., Any] | None = None  # set where the derivative is a function and not a registered rule
    forward: Callable[[list[TfTensor]], list[TfTensor]] | None = None  # of a custom rule: computes its outputs anew
    backward_at: Callable[..., Any] | None = None  # of one that depends on its inputs alone: `backward`, given those
    checkpoint: int | None = None  # where in the log the `recompute_grad` around it began
    is_loose: bool = False


def _nothing() -> None:
    return None


@dataclass(slots=True)
class Husk:
    """What stays of a tensor that was let go."""

    dtype: Any
    shape: tuple[int, ...]
    device: str
    stats: Stats | None
    tensor: Callable[[], TfTensor | None] = _nothing  # a weak reference, like the next
    origin: Callable[[], object] = _nothing  # the array that a constant was made from


TfValue: TypeAlias = Value[TfTensor, Call | None]
TfStep: TypeAlias = Step[TfTensor, Call | None]
TfHolder: TypeAlias = Holder[TfTensor, Call | None]
TfPass: TypeAlias = PassRecord[TfTensor, Call | None]
TfGradients: TypeAlias = Gradients[TfTensor, Call | None]
TfLog: TypeAlias = Log[TfTensor, Call | None]


def attrs_by_name(attrs: Attrs) -> dict[str, Any]:
    return dict(zip(attrs[::2], attrs[1::2], strict=True)) if attrs else {}


def flat_attrs(named: dict[str, Any]) -> Attrs:
    return tuple(part for pair in named.items() for part in pair) or None
