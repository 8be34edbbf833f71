"""The private names of DistributedDataParallel and its reducer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradviz.backends.torch import internals
from gradviz.errors import WrongStateError
from gradviz.record.versions import refusal

_REDUCER_METHODS = """
    _check_reducer_finalized _delay_all_reduce _remove_autograd_hooks _reset_state
    _update_process_group get_backward_stats
"""


def require() -> None:
    if missing := [name for name in _REDUCER_METHODS.split() if not hasattr(torch.distributed.Reducer, name)]:
        raise WrongStateError(refusal("torch", f"the reducer of DistributedDataParallel has no {missing[0]}"))


def gathers() -> tuple[str, str]:
    """Name the methods of a process group that gather into a list of tensors, and into one tensor."""
    is_public = hasattr(torch.distributed.ProcessGroup, "all_gather_single")  # always, once PyTorch 2.11 is dropped
    return "allgather", "all_gather_single" if is_public else "_allgather_base"


def allows_unused(wrapper: Any) -> bool:
    return bool(wrapper.find_unused_parameters or wrapper.static_graph)


def allows_uneven_inputs(wrapper: Any) -> bool:
    """Say whether the wrapper has been given to a `Join`. It stays so after that block."""
    return bool(wrapper._join_config.enable)


def unfinished_reduction(wrapper: Any) -> RuntimeError | None:
    """Return the error that the next forward pass would raise because the last backward pass left gradients out."""
    try:
        wrapper.reducer._check_reducer_finalized()
    except RuntimeError as error:
        return error
    return None


@contextmanager
def reducing_in(wrapper: Any, group: Any) -> Iterator[None]:
    """Make the wrapper reduce its gradients in another process group, since its hooks cannot be taken off.

    The reducer is reset only if it is broken or has not run yet. A reset makes this worker rebuild its buckets, which
    all workers must do together.
    """
    reducer = wrapper.reducer
    is_fresh = not wrapper.static_graph and not any(reducer.get_backward_stats())
    if is_fresh or unfinished_reduction(wrapper) is not None:
        reducer._reset_state()
    reducer._update_process_group(group)
    try:
        yield
    finally:
        reducer._update_process_group(wrapper.process_group)


def awaits_first_static_pass(wrapper: Any) -> bool:
    return bool(wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued)


def end_first_static_pass(wrapper: Any) -> None:
    """Reduce all gradients, as the first pass under `static_graph` would have done at its end had it not raised."""
    wrapper._static_graph_delay_allreduce_enqueued = True
    wrapper.reducer._delay_all_reduce()


def renew_reducer(wrapper: Any) -> None:
    """Give the wrapper a new reducer, with the same communication hooks."""
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    wrapper.reducer._remove_autograd_hooks()
    wrapper.__setstate__({"process_group": wrapper.process_group})
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)


def finished_work(result: object) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


@contextmanager
def below_autograd() -> Iterator[None]:
    """Write as a collective does, unknown to autograd and to the version counters."""
    with internals.unseen(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield
