"""The batches that a compiled step fetches by itself, kept so that its replay gets them too."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import devices, internals
from gradviz.backends.tensorflow.log_types import TfTensor
from gradviz.backends.tensorflow.measure import bytes_of
from gradviz.backends.tensorflow.watching.calls import FETCHES, GraphCall
from gradviz.record.cpython.patches import Patches

_MOST_BYTES = 256 << 20  # kept beyond an iterator's first batch of the step, since one call may train a whole epoch
_ENDLESS = 2**62


@dataclass(slots=True)
class _Fetched:
    """What one iterator has given in this step."""

    device: str
    element: dict[str, Any]
    batches: list[list[TfTensor]] = field(default_factory=list)
    size: int = 0  # of all batches but the first

    def add(self, batch: list[TfTensor]) -> None:
        self.size += sum(map(bytes_of, batch)) if self.batches else 0
        if self.size <= _MOST_BYTES:
            self.batches.append(batch)

    def iterator(self) -> TfTensor:
        """Make an iterator that gives the same batches again."""
        with tf.device(self.device):
            shapes = self.element["output_shapes"]
            parts = [tf.raw_ops.TensorDataset(components=batch, output_shapes=shapes) for batch in self.batches]
            return _iterator_over(reduce(self._joined, parts), self.element)

    def _joined(self, first: TfTensor, second: TfTensor) -> TfTensor:
        return tf.raw_ops.ConcatenateDataset(input_dataset=first, another_dataset=second, **self.element)


class Batches:
    """Hands a graph a relay in place of each iterator: one that fetches from it on demand, and keeps what it got."""

    def __init__(self) -> None:
        self._relays: dict[int, tuple[TfTensor, Any]] = {}  # by the id of a handle, with the function that fetches
        self._fetched: dict[int, _Fetched] = {}

    def relayed_inputs(self, call: GraphCall) -> list[Any]:
        """Give the call's inputs, with a relay for each iterator on the host."""
        inputs = list(call.inputs)
        for at, element in call.fetched_from.items():
            if devices.is_on_host(handle := inputs[at]):
                key = internals.tensor_id(handle)
                if key not in self._relays:
                    self._relays[key] = _relay(handle, element, _keeper(self._fetched, key))
                    weakref.finalize(handle, self._relays.pop, key)
                self._fetched.setdefault(key, _Fetched(handle.device, element))
                inputs[at] = self._relays[key][0]
        return inputs

    def clear(self) -> None:
        self._fetched.clear()

    def for_replay(self) -> Callable[[Patches], None] | None:
        """Make the function that lets eager fetches give the step's batches again. None if it fetched none."""
        kept = {key: each for key, each in self._fetched.items() if each.batches and each.size <= _MOST_BYTES}

        def install(patches: Patches) -> None:
            stand_ins = {key: each.iterator() for key, each in kept.items()}

            def execute(original: Any, op: Any, count: int, inputs: Any, *args: Any, **kwargs: Any) -> Any:
                if (op if type(op) is str else op.decode()) in FETCHES:
                    inputs = [stand_ins.get(internals.tensor_id(inputs[0]), inputs[0])]
                return original(op, count, inputs, *args, **kwargs)

            patches.wrap(*internals.EXECUTE, execute)

        return install if kept else None


def _keeper(fetched: dict[int, _Fetched], key: int) -> Callable[..., None]:
    """Make a relay's callback. It is no method, so that an iterator does not keep the watcher alive."""

    def keep(*batch: TfTensor) -> None:
        fetched[key].add(list(batch))

    return keep


def _relay(handle: TfTensor, element: dict[str, Any], keep: Callable[..., None]) -> tuple[TfTensor, Any]:
    """Make an iterator that fetches from `handle`, with the same errors and the same end, and the function it runs."""

    def fetch(number: TfTensor, source: TfTensor) -> list[TfTensor]:
        batch = tf.raw_ops.IteratorGetNext(iterator=source, **element)
        tf.py_function(keep, batch, [])
        return list(batch)

    specs = tf.TensorSpec((), tf.int64), tf.TensorSpec((), tf.resource)
    with tf.device(handle.device):
        function = tf.function(fetch, autograph=False).get_concrete_function(*specs)
        count = tf.raw_ops.RangeDataset(start=0, stop=_ENDLESS, step=1, output_types=[tf.int64], output_shapes=[[]])
        mapped = tf.raw_ops.MapDataset(input_dataset=count, other_arguments=[handle], f=function, **element)
        return _iterator_over(mapped, element), function


def _iterator_over(dataset: TfTensor, element: dict[str, Any]) -> TfTensor:
    """Make an iterator that reads only on demand. By default tf.data would rewrite the dataset to read ahead."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    dataset = tf.raw_ops.OptionsDataset(
        input_dataset=dataset, serialized_options=internals.serialised(options), **element
    )
    iterator = tf.raw_ops.AnonymousIteratorV3(**element)
    tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)
    return iterator
