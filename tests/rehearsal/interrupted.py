"""Interrupts a check or a toggle at random calls, once or twice, and fails if anything is left changed.

All trials share one process, as they would a kernel, so that what one leaves behind spoils the next.
"""

import builtins
import collections
import importlib
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
from support.outside import contents_of

import gradviz


def interrupt(action, moments):
    """Send SIGINT at these calls. Returns the number of calls, and whether KeyboardInterrupt came out."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        if frame.f_code.co_qualname == "Context._handle":  # plain TensorFlow crashes if this property raises
            return
        calls += 1
        if calls in moments:
            os.kill(os.getpid(), signal.SIGINT)

    # Python drops a tracer that raises, so the second interrupt comes by way of the profile function.
    def count_on(frame, event, argument):
        if event == "call" and sys.gettrace() is None:
            count(frame, event, argument)

    try:
        try:
            sys.settrace(count)
            if len(moments) > 1:
                sys.setprofile(count_on)
            action()
        finally:
            sys.setprofile(None)
            sys.settrace(None)
    except KeyboardInterrupt:
        return calls, True
    return calls, False


def patchable():
    return builtins.open, os.remove, os.stat, signal.getsignal(signal.SIGINT), list(sys.meta_path)


def main(framework, trials):
    step, read_state = importlib.import_module(f"contract.{framework}_dialect").training()
    progress = {"steps": 0}

    def train():
        while True:
            step()
            progress["steps"] += 1
            Path("best.txt").write_text("bad")
            Path(f"step{progress['steps']}.txt").write_text("bad")

    Path("best.txt").write_text("good")
    step()
    report = gradviz.check(train)
    node = next(node.id for node in report.nodes.values() if "tanh" in node.op.lower() or "mul" in node.op.lower())
    step()
    state, files, patched, choose = read_state(), contents_of("."), patchable(), random.Random(0)
    toggled = lambda: report.rerun(stop=[node])  # noqa: E731
    outcomes = collections.Counter()
    for action in (toggled, lambda: gradviz.check(train)):
        action()
        calls, _ = interrupt(action, ())
        for trial in range(trials):
            first = choose.randrange(1, calls)
            moments = (first, first + choose.randrange(1, 300))[: 1 + trial % 2]
            outcomes[interrupt(action, moments)[1]] += 1
            np.testing.assert_equal(read_state(), state, str(moments))
            assert (contents_of("."), progress, patchable()) == (files, {"steps": 0}, patched), moments
    assert outcomes[True] > 0.9 * outcomes.total(), outcomes
    after = gradviz.check(train)
    assert (after.ok, after.loss is not None, len(after.passes)) == (True, True, 2), after
    np.testing.assert_equal(read_state(), state)
    step()
    assert not all(map(np.array_equal, read_state(), state))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
