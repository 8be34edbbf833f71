"""One of the workers of test_sharding.py. It runs a set of scenarios, and writes what it saw as JSON."""

import json
import math
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import gradviz
from gradviz.backends.torch.watching import shards
from gradviz.errors import UsageError
from gradviz.record import renewal
from gradviz.record.keeping import keeper

RANK, FOLDER, WORKERS, SET = int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
STEPS = 4
FAULTS = ["cut", "forward", "backward", "raise", "exception"]
MESHES = {}


class Network(nn.Module):
    """Two workers split its 7 rows unevenly, and one of them has no row of `last`."""

    def __init__(self, width, reentrant):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 6), nn.LayerNorm(6)
        self.up, self.down, self.last = nn.Linear(6, width), nn.Linear(width, 6), nn.Linear(6, 1)
        self.reentrant = reentrant

    def block(self, x, fault):
        hidden = self.up(self.norm(x)).tanh()
        if fault == "forward":
            hidden = (hidden - 2).log()
        if fault == "backward":
            hidden = hidden + (hidden * 0).sqrt()
        if fault == "raise":
            hidden += 1
        if fault == "exception":
            raise ValueError("no such batch")
        return self.down(hidden)

    def forward(self, x, fault=None):
        x = self.first(x)
        if fault == "cut":
            x = x.detach()
        if self.reentrant is None:
            return self.last(self.block(x, fault))
        return self.last(checkpoint(self.block, x, fault, use_reentrant=self.reentrant))


def fsdp(model, mesh="flat", **options):
    for part in (model.first, model.up, model.down, model):
        fully_shard(part, mesh=MESHES[mesh], **options)


def tensor_parallel(model):
    parallelize_module(model, MESHES["flat"], {"up": ColwiseParallel(), "down": RowwiseParallel()})


def sequence_parallel(model):
    """The norm's gradients are `Partial`, and the loss is computed on DTensors."""
    plan = {
        "first": ColwiseParallel(output_layouts=Shard(0)),
        "norm": SequenceParallel(sequence_dim=0),
        "up": ColwiseParallel(use_local_output=False),
        "down": RowwiseParallel(),
        "last": RowwiseParallel(input_layouts=Replicate(), use_local_output=False),
    }
    parallelize_module(model, MESHES["flat"], plan)


def both(model):
    parallelize_module(model, MESHES["grid"]["second"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fsdp(model, "column")


HALF = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
FORMS = {
    "fsdp": {"shard": fsdp},
    "kept": {"shard": partial(fsdp, reshard_after_forward=False)},
    "resharded": {"shard": partial(fsdp, reshard_after_forward=True), "reentrant": False},
    "reentrant": {"shard": fsdp, "reentrant": True},
    "mixed": {"shard": partial(fsdp, mp_policy=HALF), "micro_batches": 2},
    "accumulating": {"shard": fsdp, "micro_batches": 3},
    "hybrid": {"shard": partial(fsdp, mesh="grid")},
    "tensor": {"shard": tensor_parallel, "has_one_batch": True},
    "sequence": {"shard": sequence_parallel, "has_one_batch": True},
    "partly": {"shard": partial(fsdp, reshard_after_forward=2)},
    "both": {"shard": both, "has_one_batch": True},
}


GRID_FORMS = ["hybrid", "both", "partly"]  # which need four workers


class Training:
    def __init__(self, shard=None, reentrant=None, micro_batches=1, has_one_batch=False):
        torch.manual_seed(0)
        self.model = Network(8 if has_one_batch else 7, reentrant)
        if shard:
            shard(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.scaler = torch.amp.GradScaler("cpu")
        self.micro_batches, self.has_one_batch = micro_batches, has_one_batch

    def loss(self, number, fault=None):
        seed = WORKERS * number + (0 if self.has_one_batch else RANK)
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))
        return self.model(x, fault).float().square().mean()

    def step(self, number, fault=None):
        self.optimizer.zero_grad()
        for part in range(self.micro_batches):
            if self.micro_batches > 1:
                self.model.set_requires_gradient_sync(part == self.micro_batches - 1)
            self.loss(number + 10 * part, None if part else fault).backward()
        if not self.has_one_batch:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()

    def loop(self, fault=None):
        for number in range(STEPS):
            self.step(number, fault)

    def state(self):
        slots = [slot for each in self.optimizer.state.values() for slot in each.values()]
        tensors = [*self.optimizer.param_groups[0]["params"], *slots]
        return [(each.to_local() if isinstance(each, DTensor) else each).tolist() for each in tensors]


UNDISTURBED = {}


def undisturbed(form):
    if form not in UNDISTURBED:
        training = Training(**FORMS[form])
        training.loop()
        UNDISTURBED[form] = training.state()
    return UNDISTURBED[form]


def plain_parameters(form):
    """The shape and the gradient norm of each parameter of the unsharded model, on this worker's first batch."""
    training = Training(has_one_batch=FORMS[form].get("has_one_batch", False))
    training.loss(0).backward()
    return {name: [list(p.shape), p.grad.norm().item()] for name, p in training.model.named_parameters()}


def summary(report):
    alarms = [finding for finding in report.findings if finding.severity != "info"]
    return {
        "ok": report.ok,
        "alarms": [[finding.kind, finding.source and finding.source.code] for finding in alarms],
        "parameters": {name: [list(p.shape), p.norm] for name, p in report.parameters.items()},
        "text": str(report),
    }


def refusal(action):
    try:
        action()
    except UsageError as error:
        return str(error)


def healthy(form):
    """Checks before the model's first step and between later ones."""
    training = Training(**FORMS[form])
    seen = {"plain": plain_parameters(form), "loss": summary(gradviz.check(training.loss, 0))}
    for number in range(STEPS):
        if number in (0, 2):
            seen[f"loop {number}"] = summary(gradviz.check(training.loop))
        training.step(number)
    return seen | {"goes on": training.state() == undisturbed(form)}


def faulty(form, fault, culprits, at=1):
    training = Training(**FORMS[form])
    for number in range(STEPS):
        if number == at:
            seen = summary(gradviz.check(training.loop, fault if RANK in culprits else None))
        training.step(number)
    return seen | {"goes on": training.state() == undisturbed(form)}


def in_the_middle():
    """A check, and a bad watched step, while gathered weights and unreduced gradients wait in FSDP."""
    states = []
    for is_disturbed in (False, True):
        training = Training(**FORMS["mixed"])
        training.model.set_requires_gradient_sync(False)
        training.model.set_reshard_after_backward(False)
        training.loss(5).backward()
        if is_disturbed:
            training.model.set_reshard_after_backward(True)
            gradviz.check(training.loop)
            with pytest.raises(gradviz.BadStep):
                gradviz.watch(training.step)(0, "backward" if RANK else None)
        training.model.set_reshard_after_backward(True)
        training.loop()
        states.append(training.state())
    return states[0] == states[1]


def questions(form):
    """What one worker asks of its report afterwards, while the other does not."""
    training = Training(**FORMS[form])
    report = gradviz.check(training.step, 0, "cut", verify=True)
    seen = summary(report)
    if RANK == 1:
        cut = report.findings[0]
        seen["release"] = refusal(lambda: seen.update(released=summary(report.rerun(release=[cut.node]))))
        seen["fix"] = refusal(lambda: report.rerun(fix=[cut]))
        report.save(FOLDER / "report.html")
        report.why("up.weight")
    training.loop()
    return seen | {"plain": plain_parameters(form), "goes on": training.state() == undisturbed(form)}


def watched(form, fault=None, culprits=(), at=2):
    training, seen = Training(**FORMS[form]), {}
    watcher = gradviz.watch(training.step, every=3)
    for number in range(STEPS):
        if fault and number == at:
            try:
                watcher(number, fault if RANK in culprits else None)
            except gradviz.BadStep as bad:
                seen = summary(bad.report) | {"text": str(bad)}
        watcher(number)
    return seen | {"goes on": training.state() == undisturbed(form)}


def history(form):
    training = Training(**FORMS[form])
    watcher = gradviz.watch(lambda: training.loss(0).backward())
    watcher()
    plain = {}
    for name, layer in training.model.named_children():
        whole = [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in layer.parameters()]
        plain[name] = math.hypot(*(each.norm().item() for each in whole))
    return {"seen": {name: norms[0] for name, (_, norms) in watcher.history.items()}, "plain": plain}


class Flow(nn.Module):
    """Autograd saves its weight, and a view of it, which FSDP frees after the forward pass."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(512) + 0.001)

    def forward(self, x):
        return (x @ self.weight.T).square().mean() - torch.linalg.slogdet(self.weight)[1]


def freed():
    model = fully_shard(Flow(), mesh=MESHES["flat"], reshard_after_forward=True)
    gradviz.watch(lambda: model(torch.ones(2, 512)).backward())()
    report = gradviz.check(model, torch.ones(2, 512))
    report.save(FOLDER / f"freed {RANK}.html")
    plain = Flow()
    plain(torch.ones(2, 512)).backward()
    return summary(report) | {"plain": plain.weight.grad.norm().item()}


def by_hand(training, number, fault):
    training.model.zero_grad()
    training.loss(number, fault).backward()
    with torch.no_grad():
        for weight in training.model.parameters():
            weight -= 0.1 * weight.grad


def evaluating_first(training, number, fault):
    """The root's weights stay gathered after a forward pass."""
    training.step(number, fault)
    with torch.no_grad():
        training.loss(number + 1)


def scaled(training, number, fault):
    training.optimizer.zero_grad()
    training.scaler.scale(training.loss(number, fault)).backward()
    training.scaler.step(training.optimizer)
    training.scaler.update()


def frozen(training, number, fault):
    training.model.up.requires_grad_(False)
    training.step(number, fault)


def never_zeroing(training, number, fault):
    training.loss(number, fault).backward()
    training.optimizer.step()


HABITS = [by_hand, evaluating_first, scaled, frozen, never_zeroing]


def with_habit(form, habit):
    """Another way to write the step: checked, then watched with a bad batch, and held against a plain run."""
    plain, training = Training(**FORMS[form]), Training(**FORMS[form])
    step, seen = partial(habit, training), {}
    watcher = gradviz.watch(step)
    for number in range(STEPS):
        habit(plain, number, None)
        if number == 1:
            seen = summary(gradviz.check(lambda: [step(each, None) for each in range(STEPS)]))
            with pytest.raises(gradviz.BadStep) as bad:
                watcher(number, "forward" if RANK else None)
            seen["bad"] = str(bad.value)
        watcher(number, None)
    return seen | {"goes on": training.state() == plain.state()}


def sharded_output():
    """The code returns a DTensor that is no scalar."""
    layer = parallelize_module(nn.Linear(4, 6), MESHES["flat"], ColwiseParallel(use_local_output=False))
    return summary(gradviz.check(layer, torch.ones(2, 4)))


def set_up_inside(form):
    """The checked code makes and shards the model, as a script does."""
    return summary(gradviz.check(lambda: Training(**FORMS[form]).loop())) | {"plain": plain_parameters(form)}


def destroying():
    """The checked code ends as a script does, so this comes last."""
    training = Training(**FORMS["fsdp"])
    return summary(gradviz.check(lambda: (training.step(0), dist.destroy_process_group())))


def first_fsdp():
    training = Training()
    training.model = FullyShardedDataParallel(training.model, device_id=torch.device("cpu"))
    training.optimizer = torch.optim.Adam(training.model.parameters())
    watcher = gradviz.watch(training.step)
    watcher(0)
    before = training.state()
    with pytest.raises(gradviz.BadStep) as bad:
        watcher(1, "backward" if RANK else None)
    seen = {"text": str(bad.value), "check": refusal(lambda: gradviz.check(training.step, 0))}
    return seen | {"is sound": training.state() == before}


def raising_alone():
    """The first worker is left waiting in its pass, on a group of its own that gives up soon."""
    group = dist.new_group(timeout=timedelta(seconds=3))
    MESHES["impatient"] = DeviceMesh.from_group(group, "cpu")
    training = Training(partial(fsdp, mesh="impatient"))
    watcher = gradviz.watch(training.step)

    def shares():
        return [(weight.to_local().tolist(), weight.grad) for weight in training.model.parameters()]

    before = shares()
    dist.barrier()
    with patch.object(shards, "PATIENCE", timedelta(seconds=0.1)), pytest.raises(RuntimeError) as raised:
        watcher(0, "raise" if RANK else None)
    dist.barrier()
    return [str(raised.value), *getattr(raised.value, "__notes__", []), shares() == before]


def lean(scenario, *args):
    """Run a scenario as if the model were large, so that the log lets its tensors go."""
    with patch.multiple(keeper, BUDGET=0, SMALL=8):
        return scenario(*args)


def main_scenarios():
    for form in [form for form in FORMS if form not in GRID_FORMS]:
        yield f"healthy {form}", partial(healthy, form)
        yield f"watch {form}", partial(watched, form, "backward", [0, 1] if form == "sequence" else [1])
    for form in ("fsdp", "tensor"):
        for fault in FAULTS:
            yield f"{fault} {form} one", partial(faulty, form, fault, [1])
        yield f"set-up {form}", partial(set_up_inside, form)
        yield f"questions {form}", partial(questions, form)
        yield f"watch {form} forward", partial(watched, form, "forward", [1], at=0)
        yield f"watch {form} raise", partial(watched, form, "raise", [0, 1])
    for form in ("fsdp", "tensor", "sequence"):
        yield f"history {form}", partial(history, form)
    yield from {"in the middle": in_the_middle, "freed": freed, "output": sharded_output}.items()


def more_scenarios():
    for form in ("fsdp", "tensor"):
        for fault in FAULTS:
            yield f"{fault} {form} all", partial(faulty, form, fault, [0, 1], at=0)
        for habit in HABITS:
            if (form, habit) != ("tensor", scaled):  # PyTorch cannot unscale DTensors and plain tensors together
                yield f"habit {habit.__name__} {form}", partial(with_habit, form, habit)
        yield f"lean healthy {form}", partial(lean, healthy, form)
        yield f"lean backward {form}", partial(lean, faulty, form, "backward", [1])
        yield f"lean questions {form}", partial(lean, questions, form)
        yield f"watch {form} first worker", partial(watched, form, "forward", [0])
    yield from {"first fsdp": first_fsdp, "raising alone": raising_alone}.items()


def grid_scenarios():
    for form in GRID_FORMS:
        yield f"healthy {form}", partial(healthy, form)
        yield f"watch {form}", partial(watched, form, "backward", [3])
        yield f"exception {form}", partial(faulty, form, "exception", [3])
        yield f"history {form}", partial(history, form)


def main():
    renewal.SMALL_MODEL = 0  # so that a worker whose update has run could not take it back
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    store = dist.FileStore(str(FOLDER / "store"), WORKERS)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=WORKERS, timeout=timedelta(seconds=120))
    MESHES["flat"] = init_device_mesh("cpu", (WORKERS,))
    MESHES["grid"] = init_device_mesh("cpu", (WORKERS // 2, 2), mesh_dim_names=("first", "second"))
    MESHES["column"] = MESHES["grid"]["first"]
    scenarios = {"main": main_scenarios, "more": more_scenarios, "grid": grid_scenarios}[SET]
    seen = {name: scenario() for name, scenario in scenarios()}
    seen["destroying"] = destroying()
    (FOLDER / f"{RANK}.json").write_text(json.dumps(seen))


main()
