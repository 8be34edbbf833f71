"""How TensorFlow says that memory has run out, and how much it has used."""

from __future__ import annotations

import math
import re

import tensorflow as tf

from gradviz.record.allocator import Allocator, size_named_in

# The same exception stands for some other limits. A graph's gives its reason last, where it may have been cut off.
_REFUSAL = r"(?s)\bResourceExhaustedError\b(?!.*(No space left|open files|[Qq]uota|too large|Too many links))"
_TENSOR = re.compile(r"allocating tensor with shape ?\[([\d,]*)\] and type (\w+)")


def _device_peak() -> int:
    devices = tf.config.list_logical_devices("GPU")
    return max((int(tf.config.experimental.get_memory_info(each.name)["peak"]) for each in devices), default=0)


def _requested(exception: str) -> int | None:
    """A kernel names the tensor that it could not make, and XLA the bytes."""
    if (found := _TENSOR.search(exception)) is None:
        return size_named_in(exception)
    try:
        dtype = tf.as_dtype(found[2])
    except TypeError:
        return None
    return int(dtype.size) * math.prod(map(int, re.findall(r"\d+", found[1])))


ALLOCATOR = Allocator(_REFUSAL, _device_peak, _requested)
