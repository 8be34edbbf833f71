"""Who depends on whom: one more derivative, of a single output of the model by the model's inputs.

graph.py     the ops between the data and a prediction
layouts.py   which axes hold the examples and the positions, and whether the labels are the inputs shifted
sweep.py     the derivative, which the backend takes one op at a time
shortcuts.py the ops that it can leave out
probe.py     where to seed it, and what comes back at the inputs
examples.py  whether it reaches other examples, from which op, and whether that can be meant
future.py    the same for an output's own label and later positions

A healthy model costs one sweep. Only a fault pays for another, which finds the op, and for the few that draw the map.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from warnings import catch_warnings

import numpy as np

from gradviz.record.finish import Finished
from gradviz.record.run import exclusive
from gradviz.record.spread import examples, future
from gradviz.record.spread.probe import Probe
from gradviz.trace.losses import losses_of
from gradviz.trace.model import Spread, Trace, Work

_MOST_LOSSES = 4  # that are considered for the one derivative
_NOT_MEASURED = "The labels are the inputs shifted, and whether an output can see its own label was not checked."


def find_spread(finished: Finished) -> Spread | None:
    """Measure whether an output depends on other examples or on its label. Call it after the run has been undone."""
    trace, probe = finished.trace, None
    # The framework may refuse to repeat an op. That must not cost the user the rest of the report.
    quiet = catch_warnings(action="ignore")  # the run has given each op's warnings once already
    with (
        suppress(Exception),
        finished.answers.run.shortages.surviving(Work.PROBING),
        exclusive(),
        finished.answers.replaying(),
        quiet,
        np.errstate(all="ignore"),
        ExitStack() as undo,
    ):
        undo.callback(finished.answers.keeper.recall.forget)
        probes = [each for each in islice(_probes(finished), _MOST_LOSSES) if each.is_needed()]
        probe = max(probes, key=lambda each: each.has_sequences, default=None)
        if probe is None:
            return None
        found = filter(None, (look(probe) for look in (examples.spread, future.spread)))
        return max(found, key=lambda each: each.is_certain, default=None)
    if probe is not None and any(layout.shift for layout in probe.layouts):
        trace.unchecked.append(_NOT_MEASURED)
    return None


def moved_spread(first: Trace, second: Trace) -> Spread | None:
    """Give the first trace's spread with the indices that its nodes have in a second run of the same code."""
    if (spread := first.spread) is None:
        return None
    positions = {node.id: node.index for node in second.nodes}
    node, *path = (positions.get(first.nodes[index].id) for index in (spread.node, *spread.path))
    if node is None or spread.backward >= len(second.passes):
        return None
    return replace(spread, node=node, path=tuple(index for index in path if index is not None))


def _probes(finished: Finished) -> Iterator[Probe]:
    """Go through the losses of the last pass from each place. By then a layer that starts at zero has moved.

    In a lean run it is the last one with a new outcome, such as the first in which that layer passes a gradient.
    """
    trace, is_repeat = finished.trace, finished.answers.keeper.is_repeat
    passes = enumerate(zip(trace.passes, finished.records, strict=True))
    last = {each.stack: number for number, (each, record) in passes if not (each.failures or is_repeat(record))}
    for number in last.values() if trace.has_values else ():
        for loss in losses_of(trace, trace.passes[number]):
            # A log-softmax that the code takes by itself may run over the wrong axis.
            yield Probe(finished, number, replace(loss, prediction=loss.normalised or loss.prediction))
