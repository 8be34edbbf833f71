"""`watch` under DistributedDataParallel, where no worker may stop while the others still wait for its gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradviz.backends.torch import ddp_internals
from gradviz.backends.torch.watching import internals
from gradviz.listing import first_few
from gradviz.trace.stats import Array

_MOST_NAMES = 10


class Workers:
    """The `Team` of processes in a grid, with a process group for each axis. DistributedDataParallel has one."""

    def __init__(self, groups: Sequence[Any], device: torch.device, wrapper: Any = None) -> None:
        self.gathers = 0  # so far, which is the same number on all
        self._groups = groups
        self._device = device
        self._wrapper = wrapper

    @staticmethod
    def of_wrapper(wrapper: Any) -> Workers:
        ddp_internals.require()
        return Workers([wrapper.process_group], wrapper.device, wrapper)

    @property
    def may_part(self) -> bool:
        """Say whether a `Join` now lets some take fewer steps than others, so that a vote could wait for ever."""
        return self._wrapper is not None and ddp_internals.allows_uneven_inputs(self._wrapper)

    @property
    def rank(self) -> int:
        return int(np.ravel_multi_index([g.rank() for g in self._groups], [g.size() for g in self._groups]))

    def gather(self, numbers: Array) -> Array:
        self.gathers += 1
        with internals.unobserved():
            rows = torch.from_numpy(numbers).to(self._device)[None]
            for group in reversed(self._groups):
                parts = [torch.empty_like(rows) for _ in range(group.size())]
                torch.distributed.all_gather(parts, rows, group)
                rows = torch.cat(parts)
            return np.asarray(rows.cpu())

    def anyone(self, is_bad: bool) -> bool:
        """Hold a vote: say whether the training step went bad on any worker."""
        return bool(self.gather(np.array([is_bad], np.int32)).any())


class Reductions:
    """Tracks which gradients DistributedDataParallel has been given in one training step, and which it still awaits."""

    def __init__(self, modules: Sequence[Any]) -> None:
        wrappers = [each for each in modules if isinstance(each, torch.nn.parallel.DistributedDataParallel)]
        self._weights = {
            wrapper: {id(weight): weight for weight in wrapper.parameters() if weight.requires_grad}
            for wrapper in wrappers
            if hasattr(wrapper, "reducer")
            and wrapper.process_group.size() > 1
            and not ddp_internals.allows_uneven_inputs(wrapper)
        }
        self._reached: set[int] = set()  # in the last pass
        self._active: list[Any] = []
        self._delayed: list[Any] = []

    def wrappers_of(self, leaves: Sequence[Tensor]) -> list[Any]:
        return [each for each, weights in self._weights.items() if any(id(leaf) in weights for leaf in leaves)]

    @contextmanager
    def following(self, wrappers: list[Any]) -> Iterator[None]:
        """Note the weights that get a gradient in the pass that runs inside the block."""
        self._reached = set()
        self._active = wrappers
        self._delayed = list(filter(ddp_internals.awaits_first_static_pass, wrappers))
        with ExitStack() as hooks:
            for wrapper in wrappers:
                for weight in self._weights[wrapper].values():
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(self._reach))
            yield

    def finish(self, leaves: Sequence[Tensor], engine: Callable[..., Any]) -> None:
        """After a pass has raised, send zeros for the missing gradients, so that the others' all-reduce can end."""
        owed = {id(leaf): leaf for leaf in leaves}
        for wrapper in self._active:
            if not ddp_internals.allows_unused(wrapper):
                owed |= self._weights[wrapper]
        parts = (part for wrapper in self._active for part in wrapper.modules())
        sparse = {id(part.weight) for part in parts if getattr(part, "sparse", None) is True}
        weights = tuple(weight for key, weight in owed.items() if key not in self._reached)
        zeros = (
            torch.zeros_like(each).to_sparse(1) if id(each) in sparse else torch.zeros_like(each) for each in weights
        )
        if weights:
            engine(weights, tuple(zeros), False, False, (), allow_unreachable=True, accumulate_grad=True)
        for wrapper in self._delayed:
            ddp_internals.end_first_static_pass(wrapper)

    def require_finished(self) -> None:
        """Raise DDP's error about missing gradients now, and not one training step later.

        The other workers are still in their all-reduce, and a vote could get mixed up with it.
        """
        for wrapper in self._active:
            if (error := ddp_internals.unfinished_reduction(wrapper)) is not None:
                owed = self._weights[wrapper].keys() - self._reached
                names = [f"`{name}`" for name, weight in wrapper.named_parameters() if id(weight) in owed]
                error.add_note(f"{first_few(names, _MOST_NAMES)} got no gradient: gradviz.check shows why.")
                raise error

    def _reach(self, weight: Tensor) -> None:
        self._reached.add(id(weight))
