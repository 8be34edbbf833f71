"""Taking what a finished run still holds off the accelerators, so that training has all of its room again."""

from __future__ import annotations

from gradviz.backends.tensorflow import devices
from gradviz.backends.tensorflow.forward.hooks import Hooks
from gradviz.backends.tensorflow.internals import tensor_id
from gradviz.backends.tensorflow.log_types import TfTensor
from gradviz.backends.tensorflow.measure import is_numeric
from gradviz.backends.tensorflow.state import Moment


def move_to_host(hooks: Hooks, first_values: Moment) -> Moment:
    """Replace each tensor by one copy on the host, wherever it is held. Returns the variables' first values so."""
    capture, log = hooks.capture, hooks.capture.log
    values = [value for step in log.steps for value in step.outputs]
    distant = {tensor_id(v.live): v.live for v in values if is_numeric(v.live) and not devices.is_on_host(v.live)}
    if not distant:
        return first_values
    copies = dict(zip(distant, devices.all_to_host(list(distant.values())), strict=True))

    def moved(tensor: TfTensor) -> TfTensor:
        return copies.get(tensor_id(tensor), tensor) if is_numeric(tensor) else tensor

    capture.holds.loosen(log.steps)
    for value in values:
        value.live = moved(value.live)
        if isinstance(value.step.origin, list):  # of a batch
            value.step.origin = list(map(moved, value.step.origin))
    for holder in log.holders:
        holder.live = moved(holder.live)
    for record in log.passes:
        record.names, record.seeds = {}, record.seeds and [moved(seed) for seed in record.seeds]
    for tape in hooks.tapes.records.values():
        tape.watched = [(position, moved(tensor)) for position, tensor in tape.watched]
    for call in hooks.functions.calls.values():
        call.args, call.kwargs, call.result = (), {}, None
    capture.draws.replace_tensors(moved)
    return {key: (variable, moved(tensor)) for key, (variable, tensor) in first_values.items()}
