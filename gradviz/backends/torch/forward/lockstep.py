"""Keeping the workers of a sharded check together, so that none waits in a collective that another will never reach.

Before each collective, the workers of its group tell each other what they are about to do. One whose code has ended
says so in the same way. If they differ, all of them learn it at the same vote, and none starts the collective.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from zlib import crc32

import torch
import torch.distributed as dist

from gradviz.backends.torch import internals, shard_internals
from gradviz.backends.torch.forward.calls import tensors_in
from gradviz.errors import WrongStateError
from gradviz.record.cpython.patches import Patches

_ENDED = -1  # in a vote, in place of a collective's checksum


@dataclass(frozen=True, slots=True)
class NeedsWorkers:
    """The `function` of a call that one worker cannot make again."""

    what: str

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise WrongStateError(
            f"{self.what} needs the other workers, so it cannot be run again here: "
            "edit the code, and check again on all workers."
        )


class Lockstep:
    """`on_collective` gets the rank of a worker that brings a NaN or Inf where this one brings none, else None.

    `on_parting` gets a sentence on how the workers differ.
    """

    def __init__(self, on_collective: Callable[[int | None], None], on_parting: Callable[[str], NoReturn]) -> None:
        self._on_collective = on_collective
        self._on_parting = on_parting
        self._groups: dict[str, tuple[Any, str]] = {}  # by name: a process group, and the type of its device
        self._parted: tuple[str, str] | None = None  # the name of the group, and the sentence
        self._has_ended = False
        self._is_voting = False

    def install(self, patches: Patches) -> None:
        for owner, attribute, name in shard_internals.collectives():
            patches.wrap(owner, attribute, partial(self._collective, name))
        patches.wrap(dist.ProcessGroup, "shutdown", self._shut_down)

    def join(self, mesh: Any) -> None:
        """Vote in a mesh's groups from now on. Call it at a point that all of its workers pass."""
        groups = [*mesh.get_all_groups(), *([dist.group.WORLD] if mesh.size() == dist.get_world_size() else [])]
        self._groups |= {group.group_name: (group, mesh.device_type) for group in groups if group.size() > 1}

    def end(self) -> None:
        """Tell the others that this worker's code has ended. Any later collective is refused."""
        if not self._has_ended:
            self._has_ended = True
            names = [name for name in self._groups if self._parted is None or name != self._parted[0]]
            # All are started before the first is awaited, since the others may be waiting in any of the groups.
            with suppress(RuntimeError):  # a worker has died, which must not cost this one its report
                for work, _ in [self._start_vote(name, _ENDED, False) for name in names]:
                    work.wait()

    def _shut_down(self, original: Any, group: Any) -> Any:
        """End while the group still works, as a script that calls `destroy_process_group` needs."""
        if shard_internals.group_name_in((group,)) in self._groups:
            self.end()
        return original(group)

    def _collective(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._groups and not self._is_voting:
            if self._has_ended:
                NeedsWorkers(f"`{name}`")()
            if self._parted is None and (group := shard_internals.group_name_in(args)) in self._groups:
                self._agree(group, name, tensors_in(args)[-1] if name in shard_internals.EVEN_COLLECTIVES else None)
            if self._parted is not None:
                self._on_parting(self._parted[1])
        return original(*args, **kwargs)

    def _agree(self, group: str, name: str, given: Any) -> None:
        """Hold the vote before a collective. `given` is this worker's tensor, if all must give one of that size."""
        with internals.unseen():
            given = None if given is None else shard_internals.local_part(given)
            intent = crc32(f"{name} {None if given is None else given.nbytes}".encode())
            is_bad = given is not None and not given.isfinite().all()
            work, rows = self._start_vote(group, intent, is_bad)
            work.wait()
            ranks = dist.get_process_group_ranks(self._groups[group][0])
            votes = dict(zip(ranks, torch.stack(rows).tolist(), strict=True))
        for rank, (other, _) in votes.items():
            if other != intent:
                deed = "has left the step" if other == _ENDED else "runs another collective"
                self._parted = group, f"This worker waits in `{name}`, but worker {rank} {deed}: see its report."
                return
        self._on_collective(None if is_bad else next((rank for rank, vote in votes.items() if vote[1]), None))

    def _start_vote(self, name: str, intent: int, is_bad: bool) -> tuple[Any, list[Any]]:
        group, device = self._groups[name]
        self._is_voting = True
        try:
            with internals.unseen():
                own = torch.tensor([intent, is_bad], device=device)
                rows = [torch.empty_like(own) for _ in range(group.size())]
                return dist.all_gather(rows, own, group, async_op=True), rows
        finally:
            self._is_voting = False
