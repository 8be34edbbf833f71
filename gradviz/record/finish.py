"""From a run that has ended to its trace. This is the one order in which every backend is questioned."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradviz.record import assemble
from gradviz.record.backend import Answers
from gradviz.record.edits import Edits
from gradviz.record.ending import drop_tracebacks
from gradviz.record.links import link_reentries
from gradviz.record.log import OWN_TAPE, Holder, PassRecord, Step
from gradviz.record.movement import add_movement
from gradviz.record.passes import projection
from gradviz.record.second_look import lacks_gradient
from gradviz.record.verify import nodes_to_verify
from gradviz.record.waste import note_waste
from gradviz.trace.model import Trace
from gradviz.trace.roles import NEEDS_REGULAR_MATRIX

_NOT_VERIFIED = "The operands of some ops were let go to save memory, so their derivatives were not verified."


@dataclass(frozen=True, slots=True)
class Finished:
    """A trace, with the parts of the log that it was made of."""

    answers: Answers
    trace: Trace
    steps: list[Step]  # one for each node
    records: list[PassRecord]  # one for each pass
    unchecked: tuple[str, ...]  # what holds for the forward graph, and so for every toggle too


def finish(answers: Answers, edits: Edits) -> Finished:
    """Choose the passes, build the forward graph, and add the gradients and the first exception."""
    run, log = answers.run, answers.log
    log.scope = None
    with answers.reading():
        records, parameters = _choose_passes(answers)
        if answers.error is None and not run.was_halted and not log.raised:
            answers.refuse_misuse(records)
        answers.label_leaves(records)
        note_waste(answers, records)
    answers.release_graph(records)
    with answers.reading():
        trace, steps = answers.empty_trace(), answers.shown_steps(records)
        trace.unchecked, trace.toggles, trace.cut_off = run.unchecked, edits.toggles, run.cut_off
        answers.keeper.recall.offer(
            step.inputs[0] for step in steps if step.role in NEEDS_REGULAR_MATRIX and step.inputs
        )
        assemble.add_nodes(trace, steps, answers.measures(trace))
        answers.complete_nodes(trace, steps, records)
        assemble.name_parameters(trace, parameters)
        trace.updates = assemble.updates_of(log, records)
        trace.switched_off = tuple((value.index, mode) for value, mode in log.switched_off if value.index >= 0)
        finished = Finished(answers, trace, steps, records, tuple(trace.unchecked))
        add_passes(finished, trace, edits, as_run=True)
        trace.failure, trace.stopped_early = answers.failure(trace), run.was_halted
        if trace.updates and records and trace.has_values and (gauge := answers.gauge()) is not None:
            add_movement(trace, log, records, gauge, answers.keeper.samples)
    drop_tracebacks(answers.error, log)
    return finished


def compare(finished: Finished) -> None:
    """Hold the trace against finite differences, if they were asked for, and against the compiled code."""
    answers, trace, options = finished.answers, finished.trace, finished.answers.run.options
    if options.verify and trace.has_values:
        options.progress("Comparing derivatives with finite differences…")
        with answers.reading():
            _recall_to_verify(finished)
            answers.verify(trace, finished.steps)
            answers.keeper.recall.forget()
    answers.compare_compiled(trace, finished.records)


def _recall_to_verify(finished: Finished) -> None:
    """Bring back the operands and results of the ops that `verify` tries, which are a few from each place."""
    steps = [finished.steps[node.index] for node, _ in nodes_to_verify(finished.trace)]
    finished.answers.keeper.recall.offer(value for step in steps for value in (*step.inputs, *step.outputs))
    whole = {(step.op, step.stack) for step in steps if not any(v.is_gone for v in (*step.inputs, *step.outputs))}
    if any((step.op, step.stack) not in whole for step in steps):
        finished.answers.run.note_unchecked(_NOT_VERIFIED)


def add_passes(finished: Finished, trace: Trace, edits: Edits, as_run: bool) -> None:
    """Add each pass's gradients under the edits to a trace that has the forward graph."""
    answers, log = finished.answers, finished.answers.log
    differentiator, measures = answers.differentiator(edits, as_run), answers.measures(trace)
    asked = {holder for record in finished.records for holder in record.sources}
    others = [holder for holder in log.holders if holder.needs_gradient and holder not in asked]
    for record in finished.records:
        seen = differentiator.gradients(record, others)
        if record.roots and not seen.raised and not (as_run and answers.keeper.is_repeat(record)):
            differentiator.look_closer(record, seen, others, at_cuts=lacks_gradient(record, seen))
        differentiator.settle(record, seen)
        unwatched = differentiator.unwatched(record, seen)
        answers.keeper.recall.offer(record.roots)
        backward = assemble.backward_pass(log, record, seen, unwatched, finished.steps, measures)
        if not trace.has_values:
            backward.loss = None
        trace.passes.append(backward)
        differentiator.complete_pass(trace, backward, record, seen)
        answers.keeper.recall.forget()


def _choose_passes(answers: Answers) -> tuple[list[PassRecord], Sequence[Holder]]:
    """Pick the passes to report, with one of gradviz's own if the code left a loss, and their parameters."""
    log = answers.log
    link_reentries(log.steps, answers.run.stacks, answers.stats_of, log.passes)
    own = None
    if (loss := answers.loss_to_differentiate()) is not None:
        own = PassRecord([loss], [], loss.step.stack, OWN_TAPE, len(log.steps), by_user=False)
    records = answers.passes_to_report(own)
    parameters = answers.name_parameters(records)
    if own is not None:
        own.sources = own.sources or [holder for holder in log.holders if holder.needs_gradient]
        own.end = len(log.steps)  # a parameter that no op read has just been given a step
    for record in records:
        is_no_scalar = record is own and math.prod(answers.shape_of(record.roots[0])) != 1
        if record.seeds is None and (record.forward_mode or is_no_scalar):
            record.projected = True
            record.seeds = [answers.seed_from(projection(answers.shape_of(root)), root) for root in record.roots]
    return records, parameters
