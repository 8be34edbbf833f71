"""The whole of a check, its toggles and peak memory, against a plain step and against `detect_anomaly`."""

import resource
import subprocess
import sys
import warnings

import torch
import transformers
from _timing import ratios

import gradviz

CUTS = ("half-way", "late")  # where a `detach` is released; the late one has nearly the whole model behind it


def gpt2(cut=None):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=4, n_embd=256, n_head=4, n_positions=64, vocab_size=1000, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).train(), torch.randint(1000, (8, 64))
    if cut is not None:
        detached = {"half-way": model.transformer.h[2].ln_1, "late": model.transformer.h[3].ln_2}[cut]
        detached.register_forward_hook(lambda module, inputs, output: output.detach())
    return lambda: model(tokens, labels=tokens).loss, list(model.parameters())


def unrolled_rnn(cut=None):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(0.15 * torch.randn(32, 32)) for _ in range(2)]
    sequence = torch.randn(200, 8, 32).unbind()
    cut_at = {None: None, "half-way": 100, "late": 199}[cut]

    def loss():
        state = torch.zeros(8, 32)
        for number, x in enumerate(sequence):
            state = torch.tanh(x @ weights[0] + (state.detach() if number == cut_at else state) @ weights[1])
        return (state * state).mean()

    return loss, weights


def times(build):
    loss, weights = build()

    def plain():
        torch.autograd.grad(loss(), weights)

    def peer():
        with torch.autograd.detect_anomaly():
            plain()

    def stop():
        report.rerun(stop=[middle])

    def check():
        nonlocal report
        report = gradviz.check(loss)

    report = gradviz.check(loss)
    assert report.ok, str(report)
    activations = [node.id for node in report.nodes.values() if node.op == "tanh"]
    middle = activations[len(activations) // 2]
    base, of = ratios(plain, {"check": check, "stop": stop, "close": lambda: report.close(), "peer": peer}, rounds=31)
    return base, of | {cut: release_time(plain, build(cut)[0]) for cut in CUTS}


def release_time(plain, cut_loss):
    def check():
        nonlocal report, stops
        report = gradviz.check(cut_loss)
        stops = [node.id for node in report.nodes.values() if node.op == "detach"]

    report = stops = None
    actions = {"check": check, "release": lambda: report.rerun(release=stops), "close": lambda: report.close()}
    return ratios(plain, actions, rounds=31)[1]["release"]


def peak_memory(build, way):
    """In a process of its own: the peak resident size before the step and after it."""
    command = [sys.executable, __file__, build.__name__, way]
    return [int(size) for size in subprocess.run(command, capture_output=True, check=True).stdout.split()]


def print_peak_memory(build, way):
    gradviz.check(lambda: torch.ones(2, requires_grad=True).sum()).close()  # imports the backend
    loss, weights = build()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    gradviz.check(loss) if way == "check" else torch.autograd.grad(loss(), weights)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def main():
    torch.set_num_threads(1)  # idle threads spin, and would add their CPU time to each stretch of Python
    builds = (gpt2, unrolled_rnn)
    # First, since a child starts from its parent's peak.
    (idle, plain), (_, checked) = (peak_memory(gpt2, way) for way in ("plain", "check"))
    print(f"{'':14}{'plain step':>12}{'check':>8}{'stop':>8}{'release':>8}{'late':>8}{'detect_anomaly':>16}")
    for build in builds:
        base, of = times(build)
        ours = "".join(f"{of[way]:7.2f}×" for way in ("check", "stop", *CUTS))
        print(f"{build.__name__:14}{base * 1e3:9.1f} ms{ours}{of['peer']:15.2f}×")
    print(f"peak memory of gpt2: {checked / plain:.2f}×; of the step alone, {(checked - idle) / (plain - idle):.2f}×")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Anomaly Detection")
    transformers.logging.set_verbosity_error()
    print_peak_memory(globals()[sys.argv[1]], sys.argv[2]) if sys.argv[1:] else main()
