"""Interleaved timing, shared by the benchmarks."""

import gc
import statistics
import time


def ratios(baseline, others, rounds=7, warm_up=1):
    """The baseline's seconds, and each other action's time as a multiple of it.

    The actions take turns, each is compared with the baseline of its own round, and medians are given. The clock is
    the CPU time of all threads, which other work on the machine disturbs least.
    """
    rows = []
    for _ in range(warm_up + rounds):
        base = seconds(baseline)
        rows.append([base, *(seconds(action) / base for action in others.values())])
    base, *medians = (statistics.median(column) for column in zip(*rows[warm_up:], strict=True))
    return base, dict(zip(others, medians, strict=True))


def seconds(action):
    gc.collect(1)  # a full collection of a framework's heap would take longer than most steps
    start = time.process_time()
    action()
    return time.process_time() - start
