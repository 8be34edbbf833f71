"""What the keeper lets go and brings back, on a log of NumPy arrays."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.lean import turn_lean

from gradviz.record.keeping import keeper as keeping
from gradviz.record.keeping.holds import Holds
from gradviz.record.keeping.recall import Gone
from gradviz.record.log import Gradients, Holder, Log, PassRecord, Value
from gradviz.trace.roles import Role
from gradviz.trace.source import NO_STACK
from gradviz.trace.stats import Stats

SIZE = 80  # bytes of each array


class ArrayHolds(Holds):
    runs = 0

    def size_of(self, value):
        return SIZE

    def let_go(self, values):
        for value in values:
            value.live = None

    def can_recompute(self, step):
        return True

    def recompute(self, step):
        self.runs += 1
        step.outputs[0].live = step.inputs[0].live + 1


class Program:
    def __init__(self):
        self.log, self.holds = Log(SimpleNamespace(fingerprint=lambda stack: 0)), ArrayHolds()
        self.keeper = keeping.Keeper(self.log, self.holds)
        self._weight = Holder(None, is_variable=True)

    def chain(self, length, start=0.0):
        """Data, and so many ops that each add 1."""
        values = [self._add(Role.INPUT, [], np.full(SIZE // 8, start))]
        for _ in range(length):
            values.append(self._add(Role.ADD, values[-1:], np.full(SIZE // 8, start + len(values))))
        return values

    def differentiate(self, root, norm):
        seen = Gradients({self._weight: Stats((), norm)})
        self.keeper.after_pass(record := PassRecord([root], [], NO_STACK, 0, len(self.log.steps), gradients=seen))
        return record

    def _add(self, role, inputs, array):
        step = self.log.add(role, role, inputs, NO_STACK)
        step.outputs.append(Value(step, array, True))
        self.keeper.tidy()
        return step.outputs[0]


@pytest.fixture
def program(monkeypatch):
    turn_lean(monkeypatch)
    monkeypatch.setattr(keeping, "WAITING", 0)
    return Program()


def test_nothing_goes_until_the_budget_is_spent(program, monkeypatch):
    monkeypatch.setattr(keeping, "BUDGET", 10 * SIZE)
    values = program.chain(9)
    assert not program.keeper.is_lean and program.keeper.held_bytes == 10 * SIZE
    program.chain(0)
    assert [value.is_gone for value in values] == [False] + 9 * [True]


def test_only_a_pass_with_a_new_outcome_can_be_computed_again(program):
    roots, records = [], []
    for number in range(60):
        roots.append(program.chain(3, float(number))[-1])
        records.append(program.differentiate(roots[-1], np.nan if number in (39, 41) else 1.0 + number))
    assert [number for number, record in enumerate(records) if not program.keeper.is_repeat(record)] == [0, 39]
    assert program.keeper.held_bytes <= 6 * SIZE
    program.keeper.recall.offer(roots[:50])
    assert [root.live[0] for root in roots if not root.is_gone] == [3.0, 42.0]
    with pytest.raises(Gone):
        program.keeper.recall.bring_back([roots[41]])


def test_a_walk_backwards_holds_a_part_and_runs_each_op_a_few_times(program):
    values = program.chain(400)
    for number in range(400, 0, -1):
        program.keeper.recall.bring_back_in_turn(values[number - 1 : number + 1])
        assert values[number].live[0] == number and program.keeper.held_bytes <= 103 * SIZE
    assert program.holds.runs <= 3 * 400
    program.keeper.recall.forget()
    assert program.keeper.held_bytes == SIZE
