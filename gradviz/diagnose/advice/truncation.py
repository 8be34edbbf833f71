"""What to say about a gradient that passes through integers."""

from __future__ import annotations

from gradviz.diagnose.advice import words
from gradviz.diagnose.advice.cuts import straight_through
from gradviz.diagnose.results import Wording
from gradviz.trace.model import Node, Trace


def truncated(trace: Trace, cast: Node) -> Wording:
    dtype = trace.tensors[cast.outputs[0]].dtype
    return Wording(
        f"{words.op_name(cast)} passes only the whole part of its gradient",
        f"{words.op_as_typed(cast)} gives {dtype} values, and their gradient is {dtype} too, so each element below 1 "
        "becomes 0. Once the loss is smaller, nothing gets through.",
        f"Stay in floats, and round straight through: {straight_through(trace, 'x', words.spell(trace, 'round'))}.",
    )
