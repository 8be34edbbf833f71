"""Reading a pass's autograd graph before it runs, for its leaves and for the matrices that it inverts or factors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from gradviz.backends.torch.errors import dtype_name
from gradviz.backends.torch.internals import layers_of, leaf_of
from gradviz.backends.torch.measure import on_host
from gradviz.backends.torch.shard_internals import is_dtensor, shard_of
from gradviz.backends.torch.watching import internals
from gradviz.trace.stats import condition_number

_LARGEST_MATRICES = 2**20  # elements; the singular values of more would stall the training
_LOOK_BACK = 64  # nodes searched for the weight that a matrix is named after


@dataclass(frozen=True, slots=True)
class Matrix:
    """A matrix that an op inverts or factors, with its condition number."""

    op: str
    condition: float
    dtype: str
    weight: Tensor  # the nearest weight that it was computed from, or None
    is_weight: bool


def nodes_behind(starts: Iterable[Node]) -> Iterator[Any]:
    """Yield these autograd nodes and all that they lead to, nearest first."""
    nodes = [node for node in starts if node is not None]
    seen = {None, *nodes}
    for node in nodes:
        yield node
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)


def leaves_among(nodes: Iterable[Node]) -> list[Tensor]:
    return [leaf for leaf in map(leaf_of, nodes) if leaf is not None]


def hides_leaves(nodes: Iterable[Node]) -> bool:
    """Say whether the graph has a reentrant checkpoint, whose leaves appear only during the pass."""
    return any(kind.__name__ == internals.REENTRANT_NODE for kind in set(map(type, nodes)))


def matrices_among(nodes: Iterable[Node]) -> Iterator[Matrix]:
    for node in nodes:
        if (saved := internals.saved_matrix(node)) is None:
            continue
        op, matrix, power = saved
        matrix = layers_of(matrix)[-1]
        with internals.unobserved():
            condition = condition_number(on_host(matrix)) if _can_be_read(matrix) else None
        if condition is not None:
            weight, is_weight = _origin(node.next_functions[0][0])
            dtype = dtype_name(weight if is_weight else matrix)
            yield Matrix(op, condition * condition if power == 2 else condition, dtype, weight, is_weight)


def _can_be_read(matrix: Tensor) -> bool:
    """Say whether it is small enough and all here. FSDP frees a gathered weight until the pass needs it again."""
    return matrix.numel() <= _LARGEST_MATRICES and not is_dtensor(matrix) and bool(matrix.untyped_storage().nbytes())


def _origin(node: Node) -> tuple[Any, bool]:
    """Find the nearest weight behind a node, and say whether the node is that weight itself, apart from casts."""
    while type(node).__name__ == internals.CAST_NODE:
        node = node.next_functions[0][0]
    near = islice(nodes_behind([node]), _LOOK_BACK)
    return shard_of(next(iter(leaves_among(near)), None)), leaf_of(node) is not None
