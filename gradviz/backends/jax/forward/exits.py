"""Recording the values that leave JAX for Python or NumPy."""

from __future__ import annotations

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradviz.backends.jax import internals
from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.log_types import JaxStep
from gradviz.backends.jax.measure import carries_gradient, is_array
from gradviz.record.cpython.patches import Patches
from gradviz.record.log import Value
from gradviz.record.source.files import is_user_file
from gradviz.trace.roles import Role

_NAMES = {
    "__array__": "np.asarray",
    "__float__": "float()",
    "__complex__": "complex()",
    "__int__": "int()",
    "item": ".item()",
    "tolist": ".tolist()",
}
_METHODS = {name: method for method, name in _NAMES.items()}
# Libraries that know JAX look at a value only when it is no tracer, which under the check is always.
_UNAWARE_OF_JAX = frozenset({"numpy", "scipy", "sklearn", "skimage", "pandas", "statistics", "torch", "cv2", "PIL"})


def watch_exits(capture: Capture, patches: Patches) -> None:
    def hook_for(name: str) -> Any:
        def to_host(original: Any, array: jax.Array, *args: Any, **kwargs: Any) -> Any:
            if internals.current_trace() is capture.trace and capture.may_be_derived(array):
                caller = sys._getframe(2)
                library = caller.f_globals.get("__name__", "").partition(".")[0]
                if library in _UNAWARE_OF_JAX or is_user_file(caller.f_code.co_filename):
                    step = capture.add(name, Role.EXIT, [array])
                    step.outputs.append(Value(step, array, True, on_host=True))
                    capture.has_exits = True
                    capture.residuals.end_doubt()
            return original(array, *args, **kwargs)

        return to_host

    def device_get(original: Any, array: jax.Array) -> Any:
        """Hand back a value that may be differentiated as it is, as JAX does with a tracer."""
        may_be_in_a_loss = capture.is_differentiating or not capture.log.passes
        is_followed = is_array(array) and carries_gradient(array) and capture.may_be_derived(array)
        return array if may_be_in_a_loss and is_followed and capture.levels() is not None else original(array)

    patches.wrap(*internals.DEVICE_GET, device_get)
    for owner, method in internals.TO_HOST:
        patches.wrap(owner, method, hook_for(_NAMES[method]))
    if not patches.hide_buffer(internals.ConcreteArray):
        capture.run.note_unchecked("On this Python, arrays that NumPy reads directly (np.asarray) cannot be seen.")


def refusal(step: JaxStep) -> Exception | None:
    """Find what JAX raises, if anything, when a value that is being differentiated takes this exit."""
    live = step.inputs[0].live

    def leave(tracer: Any) -> Any:
        getattr(tracer, _METHODS[step.op])()
        return tracer

    try:
        jax.vjp(leave, jnp.asarray(np.zeros(live.shape, live.dtype)))
    except jax.errors.JAXTypeError as error:
        refused: Exception = error.with_traceback(None)
        return refused
    return None
