"""What to say when memory has run out."""

from __future__ import annotations

import math
import re

from gradviz.diagnose.advice import words
from gradviz.diagnose.advice.words import join
from gradviz.diagnose.results import Wording
from gradviz.listing import first_few
from gradviz.trace.model import Node, Shortage, Tensor, Trace, Work
from gradviz.trace.roles import LEAVES

_MOST_TENSORS = 3
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_OWN_WORK = {
    Work.MEASURING: "measuring a tensor",
    Work.BUILDING: "building the report",
    Work.PROBING: "measuring whether an output depends on other examples or on its label",
}
_SMALLER_CHECK = (
    "Check with a smaller batch, on which gradients take the same paths. If the code runs without gradviz, the "
    "training itself needs no change."
)
_WITHOUT_CHECK = (
    "If the code runs without gradviz, only the check needs the smaller batch: it takes some memory of its own, and "
    "runs compiled code op by op."
)


def place(node: Node | None, is_backward: bool) -> str:
    """Say where memory ran out, as the end of a clause. Empty if it was between ops."""
    if node is None:
        return " in the backward pass" if is_backward else ""
    return f" {'in the backward pass, ' * is_backward}at {words.op_name(node)}"


def in_own_work(trace: Trace, shortage: Shortage, where: str) -> Wording:
    """Word a shortage that gradviz met while it worked for itself."""
    if shortage.work is Work.COMPARING:  # which runs the user's compiled code, so either may be the cause
        cause = "The run had room, and the comparison with its compiled form or with finite differences had none."
        fix = f"{_SMALLER_CHECK} Or leave the comparison out, with `compiled=False` and without `verify`."
    else:
        cause, fix = f"gradviz itself ran out of memory while {_OWN_WORK[shortage.work]}.", _SMALLER_CHECK
    return Wording(f"The check ran out of memory{where}", join(cause, _figures(trace, shortage)), fix)


def of_kept_tensors(trace: Trace, shortage: Shortage, where: str) -> Wording:
    """Word a request that would have fitted in what gradviz was keeping."""
    cause = (
        f"gradviz was keeping {_size(shortage.held)} of tensors, which would have covered the request unless the code "
        "holds them too."
    )
    return Wording(f"The check ran out of memory{where}", join(_figures(trace, shortage), cause), _SMALLER_CHECK)


def of_one_request(trace: Trace, shortage: Shortage, where: str, node: Node | None) -> Wording:
    """Word a request that is larger than all the memory that was in use."""
    message = join(_figures(trace, shortage, with_tensors=False), "This one request is more than all that was in use.")
    if node is not None and node.inputs:
        forms = [
            words.form(trace.tensors[tensor]) for tensor in node.inputs if trace.producer(tensor).rule != node.index
        ]
        message += f" {words.op_as_typed(node)} takes {first_few(forms, _MOST_TENSORS) or 'no tensor'}."
    fix = (
        "Check the shapes here, since a broadcast or a size that is wrong makes a huge tensor. If they are meant, "
        "compute it in parts, or use a smaller batch or shorter sequences."
    )
    return Wording(f"Memory runs out{where}", message, fix)


def of_the_step(trace: Trace, shortage: Shortage, where: str, is_between_ops: bool) -> Wording:
    """Word a shortage that no single tensor explains."""
    fix = "Use a smaller batch, and accumulate gradients to make up for it; or checkpoint the activations."
    if trace.passes and is_between_ops:
        fix += " An optimizer's needs follow the weights: if this line is its step, train fewer of them."
    elif len(trace.passes) > 1:
        fix += " An earlier pass had room, so also look for tensors that the loop keeps, such as losses in a list."
    return Wording(f"Memory runs out{where}", _figures(trace, shortage), join(fix, _WITHOUT_CHECK))


def _figures(trace: Trace, shortage: Shortage, with_tensors: bool = True) -> str:
    """Give the request, the peaks and the largest results."""
    name = words.exception_name(shortage.exception)
    request = "An allocation" if shortage.requested is None else f"A request for {_size(shortage.requested)}"
    figures = ((shortage.device_peak, "on the device"), (shortage.process_peak, "for the process"))
    peaks = " and ".join(f"{_size(size)} {whose}" for size, whose in figures if size)
    largest = _largest_results(trace) if with_tensors else ""
    return join(f"{request} raised {name}.", peaks and f"The peak so far was {peaks}.", largest)


def _largest_results(trace: Trace) -> str:
    """Name the largest tensors that ops made, one for each shape."""
    results = {(each.shape, each.dtype): each for each in reversed(trace.tensors) if _is_result(trace, each)}
    described = []
    for tensor in sorted(results.values(), key=_bytes, reverse=True)[:_MOST_TENSORS]:
        node = trace.nodes[tensor.producer]
        described.append(f"{words.form(tensor)} ({_size(_bytes(tensor))}) of {words.op_name(node)}{words.place(node)}")
    return f"The largest results: {'; '.join(described)}." if described else ""


def _is_result(trace: Trace, tensor: Tensor) -> bool:
    return bool(tensor.shape) and tensor.parameter is None and trace.nodes[tensor.producer].role not in LEAVES


def _bytes(tensor: Tensor) -> int:
    bits = re.search(r"\d+", tensor.dtype)
    return math.prod(tensor.shape) * (int(bits[0]) if bits else 8) // 8


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    number = count / 1024**power
    return f"{number:,.{1 if power and number < 100 else 0}f} {_UNITS[power]}"
