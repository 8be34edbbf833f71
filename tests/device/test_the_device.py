"""The test device behaves as an accelerator does, in the ways that the other tests rely on."""

import threading

import pytest
import torch
from support.device import DEVICE, live_bytes, metered, meters


def test_the_host_reads_it_only_through_a_copy_which_is_metered():
    x = torch.ones(100, device=DEVICE)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with metered() as used:
        assert (x + x).cpu().sum() == 200
    assert (used.syncs, used.bytes_to_host, used.peak_bytes) == (1, 400, live_bytes() + 400)


def test_it_runs_out_of_memory():
    meters.capacity = live_bytes() + 1000
    kept = torch.empty(200, device=DEVICE)
    assert torch.accelerator.memory_allocated() == meters.live_bytes
    with pytest.raises(torch.OutOfMemoryError):
        kept.clone()


def test_it_has_generators_of_its_own():
    cpu, device = torch.get_rng_state(), torch.fake.get_rng_state()
    own = torch.Generator(DEVICE)
    assert not torch.equal(*(torch.rand(3, device=DEVICE, generator=own) for _ in range(2)))
    assert torch.equal(device, torch.fake.get_rng_state())
    torch.rand(3, device=DEVICE)
    assert not torch.equal(device, torch.fake.get_rng_state())
    assert torch.equal(cpu, torch.get_rng_state())


def test_backward_runs_on_another_thread():
    w, threads = torch.ones(2, device=DEVICE, requires_grad=True), []
    w.register_hook(lambda _: threads.append(threading.get_ident()))
    w.square().sum().backward()
    assert len(threads) == 1
    assert threads[0] != threading.get_ident()


def test_batch_normalisation_moves_its_statistics():
    layer = torch.nn.BatchNorm1d(2).to(DEVICE)
    layer(torch.ones(3, 2, device=DEVICE))
    assert layer.running_mean.tolist() == pytest.approx([0.1, 0.1])
