"""Loops that compute a gradient, or the new weights, and then let go of it.

Only the log can show that. The trace leaves out ops that feed no loss, and knows nothing of what the code keeps.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from gradviz.record.backend import Answers
from gradviz.record.log import Holder, Log, PassRecord, Step, Value
from gradviz.record.rehearsal.objects.reach import Walk
from gradviz.trace.roles import Role

_COPIES = frozenset({Role.READ, Role.MOVE, Role.CAST, Role.STOP})
_USES = frozenset({Role.EXIT, Role.ASSIGN, Role.HOST_CALL, Role.EXCHANGE})


def note_waste(answers: Answers, records: Sequence[PassRecord]) -> None:
    """Note what the first round of each loop has wasted.

    The results of a last or only round may be meant for code that follows, unless the source says otherwise.
    """
    log = answers.log
    updated = {holder for update in log.updates for holder in update.holders if holder.is_variable}
    rounds: dict[object, list[PassRecord]] = {}
    for record in records:
        if record.by_user and record.sources and updated.isdisjoint(record.sources):
            rounds.setdefault(record.stack.frames, []).append(record)
    for record, *later in rounds.values():
        if log.tensor_of is None:
            continue
        if new_weights := _new_weights(log, record):
            if later or answers.is_thrown_away(new_weights[0], record):
                record.dropped = [] if _is_used(answers, record, new_weights) else new_weights
        elif later and not log.updates and answers.run.loops.has_idle_optimizer:
            record.is_wasted = not _is_read(answers, record)


def _is_read(answers: Answers, record: PassRecord) -> bool:
    if results := [value for value in record.results if value is not None]:
        # What an optimizer of pure functions makes of a gradient is kept as its state, which reads nothing.
        is_handed_over = any(map(answers.is_optimizer_op, answers.log.steps[record.end :]))
        return _is_used(answers, record, results, counts_keeping=not is_handed_over)
    return not record.was_cleared or answers.reads_gradients()


def _new_weights(log: Log, record: PassRecord) -> list[Value]:
    """Find the sums of a parameter and something made of the pass's gradient."""
    sources = set(record.sources)
    originals = {value for holder in sources for version in holder.versions for value in version.step.inputs}
    from_gradient = {value for value in record.results if value is not None}
    found = []
    for step in log.steps[record.end :]:
        if step.during is not None:
            continue
        if step.role is Role.GRADIENT or not from_gradient.isdisjoint(step.inputs):
            is_shift = step.role in (Role.ADD, Role.SUBTRACT) and step.outputs
            weights = (each for each in step.inputs if each not in from_gradient)
            if is_shift and any(_is_weight(each, sources, originals) for each in weights):
                found.append(step.outputs[0])
            from_gradient.update(step.outputs)
        if len(found) == len(sources):
            break
    return found


def _is_weight(value: Value, sources: Collection[Holder], originals: Collection[Value]) -> bool:
    while value.holder not in sources and value not in originals:
        if value.step.role not in _COPIES or len(value.step.inputs) != 1:
            return False
        value = value.step.inputs[0]
    return True


def _is_used(answers: Answers, record: PassRecord, values: Iterable[Value], counts_keeping: bool = True) -> bool:
    """Say whether anything made of these values is read, stored in a variable, differentiated or kept."""
    log, reached = answers.log, set(values)
    for step in log.steps[record.end :]:
        if not reached.isdisjoint(step.inputs):
            if _is_a_use(step):
                return True
            reached.update(step.outputs)
    if any(root in reached for each in log.passes for root in each.roots):
        return True
    if not counts_keeping:
        return False
    # The names are those from before the pass, so they lead to its results only through a container.
    assert log.tensor_of is not None
    tensors = {id(log.tensor_of(value.live)) for value in reached}
    roots = [answers.result, *record.names.values(), *(answers.run.target.roots or [answers.run.target.call])]
    return any(id(found.thing) in tensors for found in Walk(("", root) for root in roots))


def _is_a_use(step: Step) -> bool:
    return step.role in _USES or step.in_place or not step.outputs or step.outputs[0].holder is not None
