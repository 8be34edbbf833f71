"""Telling PyTorch's exceptions apart, and what can be said about them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor
from torch.autograd.graph import Node

from gradviz.backends.keras.vocabulary import KERAS_ADVICE
from gradviz.backends.torch import internals
from gradviz.backends.torch.forward.memory import Edit
from gradviz.backends.torch.log_types import TorchLog, TorchStep, TorchValue
from gradviz.record.eager.failures import advised, blame_earlier_pass, blame_edit
from gradviz.record.failures import at_line
from gradviz.record.log import ancestry
from gradviz.record.workers import OtherWorkerError
from gradviz.trace.model import Failure, FailureKind

_NO_KERNEL = re.compile(r"not implemented for '\w+'|Could not run '.*' with arguments from|dtypes not supported")
_NO_FORWARD_RULE = re.compile(r"forward AD with|implement the jvp")
_NO_RULE = re.compile(r"derivative for .* is not implemented|must implement either the backward|no autograd formula")
_NO_GRAPH = re.compile(r"does not require grad and does not have a grad_fn")
_MISSING_GRADIENTS = re.compile(
    rf"{_NO_GRAPH.pattern}|differentiated Tensor|NoneType|No gradients provided|No inf checks were recorded"
)
_OVERWRITTEN = re.compile(r"modified by an inplace operation(?:: \[\S+ \[([\d, ]*)\]\].*expected version (\d+))?", re.S)
_OUT_OF_PLACE = "Write it out of place (`x = x + y` for `x += y`, `inplace=False`), or edit a `.clone()`."
_NO_SECOND_RULE = (
    "Write this op out in basic ops. Attention does so by itself inside "
    "`with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):`."
)
_NO_LEAF = (
    "Autograd fills `.grad` only for leaves. Call `.requires_grad_()` last, after any scaling or `.to()`; "
    "for an activation, call `.retain_grad()` before the backward pass."
)
_STEP_LAST = (
    "Call every `backward()` that needs these weights before they are updated, or run the forward pass again after it."
)
_FROM_BEFORE = "It was computed before the check, and each training step's pass goes through it."
_ADVICE = {
    **KERAS_ADVICE,
    OtherWorkerError.__name__: "The fault is in the other worker's report. All workers must take the same path.",
    r"leaf Variable that requires grad is being used in an in-place": (
        "To update a parameter, do it inside `with torch.no_grad():`. To compute with it, edit a `.clone()`."
    ),
    r"Can't call numpy\(\) on Tensor that requires grad": (
        "If the loss depends on this, use `torch` ops in place of NumPy. For a log, call `.detach()` first."
    ),
    r"Inference tensors cannot be saved": "Make that tensor under `torch.no_grad()` instead, or clone it.",
    r"grad can be implicitly created only for scalar": "Reduce the loss to one number first: `loss.mean().backward()`.",
    r"can't optimize a non-leaf": "Wrap the value in `nn.Parameter(...)` last, after any scaling or `.to()`.",
    r"is a view and is being modified inplace": "Edit a `.clone()` of the view, or write the op out of place.",
    r"appears to not have been used in the graph": (
        "Differentiate by the very tensor that the result was computed from, and slice the gradient, not the input."
    ),
    r"incompatible with .grad\(\)": "Pass `use_reentrant=False` to `checkpoint`.",
}


def is_about_missing_gradients(error: BaseException) -> bool:
    """Say whether a cut may be all there is to it. Workers part ways if one of them has fewer gradients to reduce."""
    return isinstance(error, OtherWorkerError) or bool(_MISSING_GRADIENTS.search(str(error)))


def is_about_no_graph(error: BaseException) -> bool:
    return bool(_NO_GRAPH.search(str(error)))


def classify_forward(error: BaseException, inputs: Sequence[Tensor]) -> tuple[FailureKind, str]:
    message = str(error)
    if _NO_FORWARD_RULE.search(message):
        return FailureKind.NO_FORWARD_RULE, ""
    if not (_NO_KERNEL.search(message) and inputs):
        return FailureKind.FORWARD, ""
    dtypes = ", ".join(dict.fromkeys(dtype_name(tensor) for tensor in inputs))
    return FailureKind.NO_KERNEL, f"It cannot run with {dtypes} on {inputs[0].device.type}."


def classify_backward(error: BaseException) -> FailureKind:
    message = str(error)
    if _OVERWRITTEN.search(message):
        return FailureKind.OVERWRITTEN
    if "backward through the graph a second time" in message:
        return FailureKind.FREED
    return FailureKind.NO_RULE if _NO_RULE.search(message) else FailureKind.BACKWARD


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def overwriting_edit(error: BaseException, victim: TorchStep, node: Node) -> tuple[TorchValue, Edit] | None:
    """Find the value that the victim's derivative saved and lost, and the write that changed it.

    Among several, the size and the version in PyTorch's message decide.
    """
    found = _OVERWRITTEN.search(str(error))
    shape, version = found.groups() if found else (None, None)
    size = None if shape is None else math.prod(map(int, re.findall(r"\d+", shape)))
    outputs_first = node is not None and internals.saves_its_result(node)
    values = [*victim.outputs, *victim.inputs] if outputs_first else [*victim.inputs, *victim.outputs]
    edited = [(value, *value.live.edit) for value in values if value.live.edit is not None]
    candidates = {
        (value, edit): (value.live.stored().numel() == size, str(saved_version) == version)
        for value, edit, saved_version in edited
        if edit.step is not victim
    }
    return max(candidates, key=candidates.__getitem__, default=None)


def _op_named_in(message: str, roots: Sequence[TorchValue]) -> TorchStep | None:
    """Find the op behind the roots whose name shares the most words with the kernel that the message names."""
    words = set(re.findall(r"[a-z]{3,}", message.partition("derivative for")[2].partition(" is not")[0]))
    shared = {value.step: len(words.intersection(value.step.op.split("_"))) for value in ancestry(roots)}
    best = max(shared, key=shared.__getitem__, default=None)
    return best if best is not None and shared[best] else None


def explained(
    failure: Failure,
    victim: TorchStep | None,
    log: TorchLog,
    overwritten: Mapping[TorchStep, tuple[TorchValue, TorchStep]],
    has_missed_gradient: bool,
) -> Failure:
    """Add the cause and the advice to a failure. The victim is the step whose op or derivative raised."""
    if failure.kind is FailureKind.FREED:
        failure = blame_earlier_pass(failure, victim, log)
        return replace(failure, hint=_FROM_BEFORE) if victim is not None and victim.label else failure
    if failure.kind is FailureKind.NO_RULE and victim is not None and victim.during is not None:
        step = _op_named_in(failure.exception, victim.during.roots) or victim
        hint = f"It has a first derivative, but the gradient taken{at_line(victim.stack)} is differentiated again."
        return replace(failure, node=step.index, stack=step.stack, hint=hint, advice=_NO_SECOND_RULE)
    if "NoneType" in failure.exception and has_missed_gradient:
        return replace(failure, advice=_NO_LEAF)
    if failure.kind is not FailureKind.OVERWRITTEN or victim is None:
        return advised(failure, _ADVICE)
    if victim not in overwritten:
        return replace(failure, kind=FailureKind.BACKWARD, advice=_OUT_OF_PLACE)
    saved, edit = overwritten[victim]
    return blame_edit(failure, victim, saved, edit, _OUT_OF_PLACE if saved.holder is None else _STEP_LAST)
