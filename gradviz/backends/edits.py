"""Toggles, in the terms of the log, so that they also fit a second run of the same code."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradviz.backends.log import Key, Log, Step, Value
from gradviz.trace.model import Toggles, Trace
from gradviz.trace.toggles import straight_through

Place = tuple[Key, int]  # a step, and one of its outputs


@dataclass(frozen=True, slots=True)
class Edits:
    toggles: Toggles = field(default_factory=Toggles)
    stop: frozenset[Key] = frozenset()
    release: frozenset[Key] = frozenset()
    bridges: dict[Key, tuple[Place, int]] = field(default_factory=dict)  # a trial's result -> its entry, and the slot

    @classmethod
    def of(cls, toggles: Toggles, trace: Trace) -> Edits:
        def place(tensor: int) -> Place:
            producer = trace.producer(tensor)
            return _key(producer.id), producer.outputs.index(tensor)

        bridges = {}
        for node in trace.nodes if toggles.through else ():
            if node.id in toggles.through and (ends := straight_through(trace, node)):
                result, slot = place(ends[1])
                bridges[result] = (place(ends[0]), slot)
        return cls(toggles, frozenset(map(_key, toggles.stop)), frozenset(map(_key, toggles.release)), bridges)

    def stops(self, step: Step) -> bool:
        return step.key in self.stop

    def bridge(self, step: Step, log: Log) -> tuple[Value, Value] | None:
        """The two values between which a straight-through trial carries the gradient, if this step ends one."""
        if step.key not in self.bridges:
            return None
        (entry_key, entry_slot), slot = self.bridges[step.key]
        earlier = (log.steps[position] for position in range(step.position - 1, -1, -1))
        entry = next((other for other in earlier if other.key == entry_key), None)
        return None if entry is None else (entry.outputs[entry_slot], step.outputs[slot])


def _key(node_id: str) -> Key:
    op, place, occurrence = node_id.rsplit("-", 2)
    return op, int(place, 16), int(occurrence)
