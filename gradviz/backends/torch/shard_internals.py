"""The private names of DTensor and of `fully_shard` (FSDP2). Neither is imported here: code that uses one has."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradviz.backends.torch import internals
from gradviz.backends.torch.randomness import Restore
from gradviz.errors import WrongStateError
from gradviz.record.rehearsal.objects.contents import own_state
from gradviz.record.versions import refusal

DTENSOR = "torch.distributed.tensor"
FSDP = "torch.distributed.fsdp"
WRAPPED_CHILD = "_checkpoint_wrapped_module"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})

# The custom Functions that only hand tensors on, by the name of the step that each is recorded as.
CONVERSIONS = {
    "from_local": (DTENSOR, "_api._FromTorchTensor"),
    "to_local": (DTENSOR, "_api._ToTorchTensor"),
    "redistribute": (DTENSOR, "_redistribute.Redistribute"),
    "fully_shard": (FSDP, "_fully_shard._fsdp_param_group.RegisterPostBackwardFunction"),
}
_STATE = "_fully_shard._fsdp_state.FSDPState"
_GROUP = "_fully_shard._fsdp_param_group.FSDPParamGroup"
# Methods of FSDP. The first ones move weights and gradients about, and are no part of the model's graph.
PLUMBING = (
    *(f"{_STATE}.{name}" for name in ("_lazy_init", "_register_pre_backward_hook")),
    *(f"{_GROUP}.{name}" for name in ("unshard", "post_backward")),
)
GATHER = f"{_GROUP}.wait_for_unshard"
RESHARD = f"{_GROUP}.reshard"
FREE = "_fully_shard._fsdp_param.FSDPParam.free_unsharded_param"

# Collectives, as methods of a process group and as DTensor's operators. Some names exist only in some versions.
# In the first ones every worker gives one tensor of the same size, which is the last among the arguments.
EVEN_COLLECTIVES = frozenset(
    "allreduce all_gather_single _allgather_base reduce_scatter_single _reduce_scatter_base "  # noqa: SIM905
    "all_reduce all_gather_into_tensor reduce_scatter_tensor".split()
)
_OTHER_COLLECTIVES = """
    allgather allreduce_coalesced alltoall alltoall_base all_to_all_single barrier broadcast gather reduce
    reduce_scatter scatter all_reduce_coalesced shard_dim_alltoall
"""

_shards = WeakIdKeyDictionary()  # by each of FSDP's gathered copies: the parameter that the user knows


def find(package: str, path: str) -> Any:
    """Look a name up in a package. None if that has not been imported, or has no such name."""
    try:
        return attrgetter(path)(sys.modules.get(package))
    except AttributeError:
        return None


def require() -> None:
    """Raise if a private name is missing. Call it once the code has turned out to be sharded."""
    names = [*CONVERSIONS.values(), *((FSDP, path) for path in (*PLUMBING, GATHER, RESHARD, FREE))]
    for package, path in [*names, (DTENSOR, "DTensor._local_tensor")]:
        if package in sys.modules and find(package, path) is None:
            raise WrongStateError(refusal("torch", f"it has no {package}.{path}"))


def refuse_first_fsdp(modules: Iterable[Any]) -> None:
    """Raise for FSDP1, which swaps and frees the storages of the parameters themselves."""
    wrapper = find(FSDP, "FullyShardedDataParallel")
    if wrapper is not None and any(isinstance(module, wrapper) for module in modules):
        raise WrongStateError(
            "gradviz cannot follow FullyShardedDataParallel (FSDP1): shard the model with `fully_shard`, "
            "or check it before it is wrapped."
        )


def is_dtensor(tensor: object) -> bool:
    return type(tensor) not in _PLAIN_TYPES and issubclass(type(tensor), find(DTENSOR, "DTensor") or ())


def local_part(tensor: Any) -> Any:
    """Return the tensor that holds this worker's elements: a DTensor's share, or a collective's result once it is in.

    Any other tensor is returned as it is. No collective is started.
    """
    if type(tensor) in _PLAIN_TYPES:
        return tensor
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    if issubclass(type(tensor), find(_FUNCTIONAL, "AsyncCollectiveTensor") or ()):
        with internals.unseen():
            tensor.trigger_wait()
        tensor = tensor.elem
    return tensor


def collectives() -> list[tuple[Any, str, str]]:
    """List where each collective can be patched: the owner, the attribute, and the collective's name."""
    places = []
    for name in (*EVEN_COLLECTIVES, *_OTHER_COLLECTIVES.split()):
        if hasattr(torch.distributed.ProcessGroup, name):
            places.append((torch.distributed.ProcessGroup, name, name))
        for operators in (torch.ops._c10d_functional, torch.ops._dtensor):
            if hasattr(getattr(operators, name, None), "_op"):
                places.append((getattr(operators, name), "_op", name))
    return places


def group_name_in(args: tuple[Any, ...]) -> str | None:
    """Name the process group of a collective: a method is called on it, and an operator gets it or its name last."""
    group = args[0] if isinstance(args[0], torch.distributed.ProcessGroup) else args[-1]
    try:
        return group if isinstance(group, str) else getattr(group, "group_name", None)
    except RuntimeError:  # a group that was never given a name
        return None


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def fsdp_states(modules: Iterable[Any]) -> list[Any]:
    """List FSDP's state for each of these modules that `fully_shard` was called on."""
    sharded = find(FSDP, "FSDPModule") or ()
    return list(dict.fromkeys(module._get_fsdp_state() for module in modules if isinstance(module, sharded)))


def groups_of(state: Any) -> list[Any]:
    """List the groups of parameters that FSDP gathers together."""
    if hasattr(state, "_fsdp_param_groups"):  # the rest can go once no supported PyTorch has just one for a state
        return list(state._fsdp_param_groups)
    return list(filter(None, [state._fsdp_param_group]))


def copies_in(group: Any) -> list[tuple[Tensor, Tensor]]:
    """Pair each parameter of a group with the gathered copy that ops read in its place, if that has been made yet."""
    members = list(filter(_has_copy, group.fsdp_params))
    for each in members:  # with a number for `reshard_after_forward`, a module holds a larger shard between the passes
        for copy in (each._unsharded_param, getattr(each, "_sharded_post_forward_param", None)):
            if copy is not None:
                _shards[copy] = each.sharded_param
    return [(each.sharded_param, each._unsharded_param) for each in members]


def meshes_of(group: Any) -> list[Any]:
    """List the meshes over which a group is gathered."""
    return [info.mesh for info in (group.mesh_info, group.post_forward_mesh_info) if info is not None]


def note_copies(modules: Iterable[Any]) -> None:
    """Make `shard_of` know the copies that FSDP has made for these modules so far."""
    for state in fsdp_states(modules):
        for group in groups_of(state):
            copies_in(group)


def shard_of(tensor: Any) -> Any:
    """Return the user's parameter for a copy that `copies_in` has listed, and any other tensor as it is."""
    return _shards.get(tensor, tensor) if _shards and tensor is not None else tensor


def unreduced(group: Any) -> dict[int, Tensor]:
    """Give the gradients that wait in a group while its reduction is switched off, by the id of their parameter."""
    waiting = {}
    for each in filter(_has_copy, group.fsdp_params):
        gradient = each.unsharded_accumulated_grad
        if (gradient := each._unsharded_param.grad if gradient is None else gradient) is not None:
            waiting[id(each.sharded_param)] = gradient
    return waiting


def fsdp_state(state: Any) -> Restore:
    """Return a function that puts FSDP back to where it is in a training step, also from the middle of a pass.

    That takes its flags and queues, its gathered weights, which are mostly freed, and its unreduced gradients.
    """
    groups = groups_of(state)
    members = [each for group in groups for each in group.fsdp_params]
    restores = [own_state(owner) for owner in (state, state._state_ctx, state._comm_ctx, *groups, *members)]
    gradients = [(copy, copy.grad) for group in groups for _, copy in copies_in(group)]
    tensors = [tensor for each in members for tensor in (*each.all_gather_outputs, *each._unsharded_inner_tensors)]
    tensors += [local_part(each) for group in groups for each in unreduced(group).values()]
    storages = [(storage, storage.clone()) for storage in map(Tensor.untyped_storage, tensors)]

    def restore() -> None:
        for restore_one in restores:
            restore_one()
        for storage, contents in storages:
            storage.resize_(contents.nbytes())
            storage.copy_(contents)
        for copy, gradient in gradients:
            copy.grad = gradient

    return restore


def _has_copy(member: Any) -> bool:
    return hasattr(member, "_unsharded_param")
