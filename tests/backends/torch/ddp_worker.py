"""One of the two workers of test_ddp.py. It runs every scenario, and writes what it saw as JSON."""

import json
import math
import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradviz
from gradviz.record import renewal

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
STEPS = 6
WRAPPINGS = {
    "plain": {},
    "small buckets": {"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": True},
    "unused": {"find_unused_parameters": True},
    "static": {"static_graph": True},
}


class Network(nn.Module):
    def __init__(self, has_spare):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1)
        self.spare = nn.Linear(2, 2) if has_spare else None

    def forward(self, x, fault=None):
        hidden = self.norm(self.first(x * (math.nan if fault == "forward" else 1))).tanh()
        if fault == "raise":
            hidden += 1
        if fault == "backward":
            hidden = hidden + (hidden * 0).sqrt()
        return self.last(hidden)


def training(wrapping="plain", micro_batches=1, has_spare=None):
    torch.manual_seed(0)
    network = Network(wrapping == "unused" if has_spare is None else has_spare)
    model = DistributedDataParallel(network, **WRAPPINGS[wrapping])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(number, fault=None):
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * number + RANK))
        optimizer.zero_grad()
        for part in range(micro_batches):
            with model.no_sync() if part < micro_batches - 1 else nullcontext():
                loss = model(x, None if part else fault).square().mean()
                loss = loss + (math.inf if fault == "loss" else 0)
                loss.backward()
        dist.all_reduce(loss.detach())
        if fault == "update":
            optimizer.param_groups[0]["lr"] = math.nan
        optimizer.step()
        dist.barrier()

    return model, step


def weights(model):
    return [weight.tolist() for weight in model.parameters()]


def undisturbed(**form):
    model, step = training(**form)
    for number in range(STEPS):
        step(number)
    return weights(model)


def watched(fault, culprit=1, at=3, **form):
    model, step = training(**form)
    watcher, seen = gradviz.watch(step, every=2), {}
    for number in range(STEPS):
        if number == at:
            try:
                watcher(number, fault if culprit == RANK else None)
            except gradviz.BadStep as bad:
                finding = bad.report.findings[0]
                seen = {"text": str(bad), "kind": finding.kind, "code": finding.source and finding.source.code}
        watcher(number)
    return seen | {"goes on": weights(model) == undisturbed(**form)}


def going_back():
    """Only one worker's clock asks for renewals, and only the other's update goes bad."""
    model, step = training()
    with patch.multiple(renewal, HEAD_START=0, SHARE_OF_TIME=1e-9 if RANK else 1e9):
        watcher, states = gradviz.watch(step), []
        for number in range(12):
            states.append(weights(model))
            watcher(number)
        with pytest.raises(gradviz.BadStep) as bad:
            watcher(12, "update" if RANK else None)
    return {"text": str(bad.value), "is at": states.index(weights(model))}


def uneven(is_watched):
    """After an even step, one worker runs out of batches before the other."""
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    step = gradviz.watch(step) if is_watched else step
    step(torch.ones(8, 4))
    with model.join():
        for x in torch.randn(2 + 9 * RANK, 8, 4):
            step(x)
    return weights(model)


def checked_alone(wrapping, is_armed):
    """Before every step, so also before and after DDP rebuilds its buckets."""
    results = []
    for is_checked in (False, True):
        model, step = training(wrapping)
        states = set()
        for number in range(4):
            if is_armed:
                model(torch.ones(8, 4))
            if is_checked and RANK == 1:
                report = gradviz.check(step, number)
                states.add((report.exception, report.parameters["module.last.weight"].state))
            step(number)
        results.append(weights(model))
    return {"states": list(states), "goes on": results[0] == results[1]}


def gathering():
    """A compiled model whose loss takes in the other workers' outputs, checked by one worker."""
    model = torch.compile(training()[0], backend="eager")

    def loss():
        output = model(torch.arange(32.0).view(8, 4))
        others, joined, total = [torch.empty(8, 1), torch.empty(8, 1)], torch.empty(16, 1), torch.ones(())
        dist.all_gather(others, output.detach())
        (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(joined, output.detach())
        dist.all_reduce(total, async_op=True).wait()
        return output.square().sum() + (torch.cat(others) - joined).sum() + 100 * total

    report = gradviz.check(loss) if RANK == 1 else None
    own = model.module(torch.arange(32.0).view(8, 4)).square().sum().item()
    return report and {"error": report.loss - (own + 200), "unchecked": " ".join(report.unchecked)}


def unused():
    _, step = training(has_spare=True)
    seen = {}
    try:
        step(0)
        step(1)
    except RuntimeError as error:
        seen["plain"] = str(error)
    finding = gradviz.check(step, 1).findings[0]
    seen["finding"] = [finding.kind, finding.severity, sorted(finding.parameters), finding.message]
    try:
        gradviz.watch(training(has_spare=True)[1])(0)
    except RuntimeError as error:
        seen["watched"] = [str(error), *error.__notes__]
    return seen


def main():
    renewal.SMALL_MODEL = 0  # so that a worker whose update has run could not take it back
    store = dist.FileStore(str(FOLDER / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=timedelta(seconds=120))
    seen = {fault: watched(fault) for fault in ("forward", "backward", "loss")}
    seen["first worker"] = watched("backward", culprit=0)
    seen["raise without sync"] = watched("raise", micro_batches=2)
    for wrapping in WRAPPINGS:
        seen[f"raise, {wrapping}"] = watched("raise", wrapping=wrapping)
        seen[f"raise at once, {wrapping}"] = watched("raise", at=0, wrapping=wrapping)
        seen[f"check, {wrapping}"] = checked_alone(wrapping, is_armed=False)
    seen["check, armed"] = checked_alone("plain", is_armed=True)
    seen["gathering"] = gathering()
    seen["going back"] = going_back()
    seen["uneven"] = [uneven(is_watched) for is_watched in (False, True)]
    seen["unused"] = unused()
    (FOLDER / f"{RANK}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


main()
