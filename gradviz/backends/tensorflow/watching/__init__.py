"""TensorFlow's side of `watch`."""

from gradviz.backends.tensorflow.watching.fitting import batches_per_call, expect_batches, on_batches
from gradviz.backends.tensorflow.watching.guard import TensorFlowGuard as make_guard
from gradviz.backends.tensorflow.watching.refusals import refuse

__all__ = ["batches_per_call", "expect_batches", "make_guard", "on_batches", "refuse"]
