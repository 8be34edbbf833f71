"""What to say about a weight, an optimizer's state, an input or a constant that holds NaN or Inf."""

from __future__ import annotations

from collections.abc import Sequence

from gradviz.diagnose import queries
from gradviz.diagnose.advice import words
from gradviz.diagnose.advice.words import phrase, spell
from gradviz.diagnose.results import Wording
from gradviz.listing import first_few
from gradviz.trace.guards import guards_for
from gradviz.trace.model import BadSlot, Node, Trace, Update
from gradviz.trace.roles import Role
from gradviz.trace.stats import Stats

_MOST_SLOTS = 3
_FIND_THE_STEP = "To find the cause, train from there under `gradviz.watch`, which stops at the first bad step."
_GOOD_WEIGHTS = "Load weights from before they went bad, or initialise them again"


def explain(trace: Trace, node: Node, value: Stats) -> tuple[str, str]:
    """The evidence and the fix for one leaf."""
    count = words.bad_elements(value, "element")
    name = words.op_name(node) if node.label else "an input"
    from_the_start = f"{words.capitalised(name)} is bad before any op has run: {count}."
    dtype = trace.tensors[node.outputs[0]].dtype
    if node.link is not None:
        return _from_host(trace, node, count)
    if node.role in (Role.PARAMETER, Role.STATE):
        if update := queries.update_that_wrote(trace, node):
            cause, fix = spoiling_update(trace, update, dtype)
            return words.join(f"This update had finite gradients, and afterwards in {name} {count}.", cause), fix
        return from_the_start, f"{_GOOD_WEIGHTS}. {_FIND_THE_STEP}"
    if node.role is Role.CONSTANT and not value.has_nan and value.size == 1:
        return "An infinite constant enters here.", f"Use a large finite number: {finite_mask(dtype)}."
    cleaned = spell(trace, "where", f"{spell(trace, 'is_finite')}, x, 0.0")
    return from_the_start, f"Clean the data before the model sees it: `{cleaned}`."


def finite_mask(dtype: str) -> str:
    """The number to mask with. A float32 constant may still meet float16 scores."""
    mask, in_half = guards_for(dtype).mask, guards_for("float16").mask
    return mask if mask == in_half else f"{mask}, or {in_half} in float16"


def weights(trace: Trace, node: Node, value: Stats, names: Sequence[str], state: Sequence[BadSlot]) -> Wording:
    """Word all the weights that were bad when the check began, of which `node` is the first to do harm."""
    message = (
        f"{words.says(names, 'is')} bad before any op has run, so the cause lies before this check. "
        f"In {words.op_name(node)}, {words.bad_elements(value, 'element')}."
    )
    if state:
        message += f" The optimizer's state is bad too: {_slots(state)}."
    fix = f"{_GOOD_WEIGHTS}{', and make a new optimizer' if state else ''}. {_FIND_THE_STEP}"
    return Wording(f"{words.says(names, 'holds')} {words.bad_word(value)} already", message, fix)


def optimizer_state(trace: Trace, state: Sequence[BadSlot]) -> Wording:
    has_nan = any(slot.has_nan for slot in state)
    message = (
        f"The optimizer's state is bad before its first update here, so the cause lies before this check: "
        f"{_slots(state)}. Whatever the gradient and the learning rate, the update "
        f"{'writes NaN into those weights' if has_nan else 'leaves those weights stuck, or makes them NaN'}."
    )
    start_again = phrase(trace, "new optimizer", "Make a new optimizer")
    fix = f"{start_again}, or load a good state for it: loading the weights alone leaves it bad. {_FIND_THE_STEP}"
    return Wording(f"The optimizer's state holds {'NaN' if has_nan else 'Inf'} already", message, fix)


def _slots(state: Sequence[BadSlot]) -> str:
    def named(slot: BadSlot) -> str:
        name = f"`{slot.name}`" if slot.name else "the state"
        return f"{name} of `{slot.parameter}`" if slot.parameter else name

    return first_few(list(dict.fromkeys(map(named, state))), _MOST_SLOTS)


def spoiling_update(trace: Trace, update: Update, dtype: str) -> tuple[str, str]:
    """Explain an update that makes bad weights from finite gradients."""
    floor = guards_for(dtype).floor
    epsilon = update.optimizer.epsilon if update.optimizer else None
    larger = f"`{phrase(trace, 'epsilon', 'epsilon')}={floor}`"
    in_float32 = f"Keep the weights in float32, and only the ops in float16{phrase(trace, 'mixed precision')}"
    if dtype == "float16" and epsilon is not None and epsilon < float(floor):
        cause = f"The optimizer divides by a sum with its epsilon, {epsilon:g}, and in float16 that underflows."
        return cause, f"{in_float32}. Or give the optimizer {larger}."
    if epsilon == 0:
        return "The optimizer's epsilon is 0, so a gradient of 0 is divided by 0.", f"Give the optimizer {larger}."
    return "", f"Lower the learning rate. {in_float32}." if dtype == "float16" else "Lower the learning rate."


def _from_host(trace: Trace, node: Node, count: str) -> tuple[str, str]:
    """Explain a value from NumPy. What left the graph for it was finite, or the finding would be there."""
    name = f"{words.op_name(node)}, which" if node.label else "a value that"
    evidence = f"In {name} came back from NumPy, {count}. What the model gave to that code was finite."
    data = "the data that it mixes in, such as targets, or an environment's rewards and observations"
    return evidence, (
        f"Fix the NumPy code that computes it, or {data}: test those with `np.isfinite`. "
        'Under `np.errstate(all="raise")`, NumPy raises at the op that makes a NaN.'
    )
