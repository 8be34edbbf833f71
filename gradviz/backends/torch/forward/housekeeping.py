"""Library code whose ops are no part of the model's graph."""

from __future__ import annotations

from functools import lru_cache

from gradviz.trace.source import Stack

_FUNCTIONS = frozenset(
    {"<module>", "reset_parameters", "_reset_parameters", "_init_weights", "from_pretrained", "post_init"}
    | {"load_state_dict", "_infer_parameters", "add_weight", "fully_shard", "parallelize_module", "distribute_module"}
    | {"zero_grad", "clip_grad_norm_", "clip_grad_value_", "unscale_", "_maybe_opt_step"}
)
_CONSTRUCTED_IN = ("torch/nn/", "transformers/models/", "torch/optim/", "torch/utils/data/")
# These call the user's code with stand-ins for tensors.
_KERAS_TRIALS = frozenset({"symbolic_call", "compute_output_spec", "_symbolic_build"})
_TRIAL_FILES = ("torch/export/", "torch/jit/_trace.py", "torch/_vmap_internals.py", "torch/_higher_order_ops/")


def is_housekeeping(stack: Stack) -> bool:
    """Say whether a library runs this op to set a model up, or to try code out on stand-ins."""
    return any(_is_trial(frame.file, frame._function) for frame in stack.frames) or any(
        _is_set_up(frame.file, frame._function) for frame in stack.library_frames
    )


@lru_cache(maxsize=4096)
def _is_trial(file: str, function: str) -> bool:
    file = file.replace("\\", "/")
    return file.startswith(_TRIAL_FILES) or (file.startswith("keras/") and function in _KERAS_TRIALS)


@lru_cache(maxsize=4096)
def _is_set_up(file: str, function: str) -> bool:
    file = file.replace("\\", "/")
    is_constructor = function in ("__init__", "_apply") and file.startswith(_CONSTRUCTED_IN)
    return is_constructor or function in _FUNCTIONS or file == "torch/nn/init.py"
