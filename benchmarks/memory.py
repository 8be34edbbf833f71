"""The peak memory of a check against that of the plain run, and the cost of ten times the work.

    python benchmarks/memory.py [--reduced] [case ...]

Each run has a process of its own. A ratio of peaks leaves out the one copy of the weights and the optimizer's state
that putting them back needs. That copy is on the host, so a ratio of device memory leaves out nothing.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from functools import partial
from typing import NamedTuple

import _memory_workloads

MB = 2**20


class Measured(NamedTuple):
    """One run. The sizes are in bytes."""

    seconds: float  # of CPU time
    peak: int  # of the process's resident memory
    device_peak: int
    state_bytes: int
    verdict: str


def measure(workload, size, is_checked):
    """In the child: build the workload and run it."""
    train, state_bytes, device_peak = getattr(_memory_workloads, workload)(**size)
    start, verdict = time.process_time(), ""
    if is_checked:
        import gradviz

        gradviz.check(lambda: 1 / 0)  # imports the backend, which would flatter the growth of the time
        start = time.process_time()
        report = gradviz.check(train)
        assert report.passes and report.exception is None and not report._trace.cut_off, str(report)
        verdict = report._diagnosis.verdict
    else:
        train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measured(time.process_time() - start, peak, device_peak(), state_bytes, verdict)


def in_child(workload, size, is_checked):
    command = [sys.executable, __file__, "--child", json.dumps([workload, size, is_checked])]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return Measured(*json.loads(done.stdout.splitlines()[-1]))


def process_memory(workload, size):
    plain, checked = (in_child(workload, size, is_checked) for is_checked in (False, True))
    yield (
        f"{against((checked.peak - checked.state_bytes) / plain.peak, 1.3)} the plain peak: "
        f"{checked.peak / MB:,.0f} MB, less a copy of {checked.state_bytes / MB:,.0f} MB, for {plain.peak / MB:,.0f} MB"
    )
    yield f"{checked.seconds:.1f} s for {plain.seconds:.1f} s. {checked.verdict}"


def device_memory(workload, size):
    plain, checked = (in_child(workload, size, is_checked) for is_checked in (False, True))
    yield (
        f"{against(checked.device_peak / plain.device_peak, 1.5)} the plain peak on the device: "
        f"{checked.device_peak / MB:,.0f} MB for {plain.device_peak / MB:,.0f} MB"
    )
    yield checked.verdict


def ten_times(what, workload, size):
    few, many = (in_child(workload, size | {what: factor * size[what]}, True) for factor in (1, 10))
    yield (
        f"{against(many.seconds / few.seconds, 12)} the time: {many.seconds:.1f} s with {what}={10 * size[what]}, "
        f"{few.seconds:.1f} s with {size[what]}"
    )
    yield f"{many.peak / few.peak:.2f}× the peak: {many.peak / MB:,.0f} MB for {few.peak / MB:,.0f} MB"


def against(ratio, most):
    return f"{ratio:.2f}× ({'within' if ratio <= most else 'OVER'} {most}×)"


_GPT2 = {"layers": 12, "width": 768, "vocabulary": 50257, "tokens": 64, "micro_batches": 64}
_SMALL_GPT2 = {"layers": 4, "width": 256, "vocabulary": 8000, "tokens": 128, "micro_batches": 16}
_UNET, _SMALL_UNET = {"pixels": 128, "batch": 16}, {"pixels": 64, "batch": 16}
_ON_DEVICE = {"layers": 12, "width": 512, "rows": 1024, "micro_batches": 4, "updates": 2, "on_device": True}
_MLP = {"layers": 8, "width": 128, "rows": 1024, "micro_batches": 32}
_DEEP_MLP = {"layers": 100, "width": 128, "rows": 64, "micro_batches": 4}

# What is compared, on which workload, its full size, and what the reduced size changes.
CASES = {
    "gpt2": (process_memory, "gpt2", _GPT2, _SMALL_GPT2),
    "gpt2_evaluation": (
        process_memory,
        "gpt2",
        _GPT2 | {"evaluation_batches": 100},
        _SMALL_GPT2 | {"evaluation_batches": 25},
    ),
    "keras_fit": (process_memory, "unet", _UNET, _SMALL_UNET),
    "keras_evaluate": (
        process_memory,
        "unet",
        _UNET | {"evaluation_batches": 20},
        _SMALL_UNET | {"evaluation_batches": 8},
    ),
    "device": (device_memory, "mlp", _ON_DEVICE, {"width": 128, "rows": 256}),
    "micro_batches": (partial(ten_times, "micro_batches"), "mlp", _MLP, {"layers": 4, "micro_batches": 12}),
    "parameters": (partial(ten_times, "layers"), "mlp", _DEEP_MLP, {"layers": 30}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--reduced", action="store_true", help="small models, for a quick look")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure(*arguments.child)))
        return
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}: choose from {', '.join(CASES)}")
    for name in arguments.cases or CASES:
        compare, workload, full, reduced = CASES[name]
        first, second = compare(workload, full | reduced if arguments.reduced else full)
        print(f"{name:17}{first}\n{'':17}{second}", flush=True)


if __name__ == "__main__":
    main()
