"""Nothing is lost, in every framework, also when the step that goes bad has already made an update."""

import math

import numpy as np
import pytest
from contract.programs import Program

import gradviz


@pytest.fixture(scope="module", autouse=True)
def only_where_there_is_a_watch(dialect):
    if reason := getattr(dialect, "WHY_NO_WATCH", None):
        pytest.skip(reason)


def filled(dialect, number):
    return dialect.constant(np.full((4, 4), number, "float32"))


def loss_at_one(program):
    """It shows the state of the weights, and is finite only if they are."""
    return program.dialect.value(program.loss, program.parameters, filled(program.dialect, 1))


def test_an_update_that_overflows_is_the_bad_step(dialect, w):
    program = Program(dialect, ["h = p['a'] * x", f"return {w.mean('h')}"], "a")
    watcher = gradviz.watch(dialect.descent(program.loss, program.parameters, 1e20))
    for _ in range(3):
        watcher(filled(dialect, 1e-20))
    before = loss_at_one(program)
    with pytest.raises(gradviz.BadStep, match="the update made a weight NaN or Inf") as caught:
        watcher(filled(dialect, 1e25))
    assert caught.value.step == 3
    assert loss_at_one(program) == before
    watcher(filled(dialect, 1e-20))
    assert loss_at_one(program) < before


def test_a_step_that_takes_a_second_update_for_the_first_time_is_undone_whole(dialect, w):
    program = Program(dialect, ["h = p['a'] * " + w.log("x"), f"return {w.mean('h')}"], "a")
    program.x = filled(dialect, 2)
    descent = dialect.descent(program.loss, program.parameters, 0.1)
    watcher = gradviz.watch(lambda batches: [descent(batch) for batch in batches])
    for _ in range(3):
        watcher([program.x])
    before = program.plain_loss()
    with pytest.raises(gradviz.BadStep) as caught:
        watcher([program.x, filled(dialect, -1)])
    assert caught.value.step == 3
    assert math.isfinite(before)
    assert program.plain_loss() == before
