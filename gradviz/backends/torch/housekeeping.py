"""Library code whose ops are no part of the model's graph."""

from __future__ import annotations

from gradviz.trace.source import Source, Stack

_FUNCTIONS = frozenset(
    {"<module>", "reset_parameters", "_reset_parameters", "_init_weights", "from_pretrained", "post_init"}
    | {"load_state_dict", "_infer_parameters", "add_weight"}
    | {"zero_grad", "clip_grad_norm_", "clip_grad_value_", "unscale_", "_maybe_opt_step"}
)
_CONSTRUCTED_IN = ("torch/nn/", "transformers/models/", "torch/optim/", "torch/utils/data/")
# These call the user's code with stand-ins for tensors.
_TRIAL_FUNCTIONS = frozenset({"compute_output_spec", "_symbolic_build"})
_TRIAL_FILES = ("torch/export/", "torch/jit/_trace.py", "torch/_vmap_internals.py", "torch/_higher_order_ops/")


def is_housekeeping(stack: Stack) -> bool:
    return any(map(_is_trial, stack.frames)) or any(map(_is_set_up, stack.library_frames))


def _is_trial(frame: Source) -> bool:
    return frame._function in _TRIAL_FUNCTIONS or _file(frame).startswith(_TRIAL_FILES)


def _is_set_up(frame: Source) -> bool:
    is_constructor = frame._function in ("__init__", "_apply") and _file(frame).startswith(_CONSTRUCTED_IN)
    return is_constructor or frame._function in _FUNCTIONS or _file(frame) == "torch/nn/init.py"


def _file(frame: Source) -> str:
    return frame.file.replace("\\", "/")
