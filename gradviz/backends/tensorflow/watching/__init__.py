"""TensorFlow's side of `watch`."""

from gradviz.backends.tensorflow.watching.guard import TensorFlowGuard as guard
from gradviz.backends.tensorflow.watching.targets import on_batches, refuse

__all__ = ["guard", "on_batches", "refuse"]
