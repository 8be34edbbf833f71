"""Putting back what modules and optimizers hold, apart from the elements of their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradviz.backends.torch.internals import MODULE_TABLES
from gradviz.backends.torch.randomness import Restore
from gradviz.backends.torch.watching.snapshot import has_elements
from gradviz.record.rehearsal.objects.contents import keep_mapping

_PLAIN = (torch.Tensor, int, float, tuple, type(None))
_LAZY = torch.nn.modules.lazy.LazyModuleMixin


def modules_state(modules: Sequence[Any]) -> Restore:
    """Return a function that puts back modules' tensors and plain attributes, such as `training` or a counter.

    A lazy module's first call makes its parameters, which are kept.
    """
    lazy = {id(each): each for each in modules if isinstance(each, _LAZY) and each.has_uninitialized_params()}
    ready = [module for module in modules if id(module) not in lazy]
    own = list(map(vars, ready))
    tables: list[Any] = [*own, *(getattr(module, name) for name in MODULE_TABLES for module in ready)]
    before = [dict(table) if table else None for table in tables]

    def restore() -> None:
        for module in lazy.values():
            _reset_statistics(module)
        # PyTorch's own private attributes follow state that cannot be put back, such as a reducer's.
        pytorchs = {id(vars(module)) for module in ready if _is_pytorchs(module)}
        for table, entries in zip(tables, before, strict=True):
            for name, old in (entries or {}).items():
                is_plain = name in table and isinstance(old, _PLAIN) and isinstance(table[name], _PLAIN)
                if is_plain and (name[0] != "_" or id(table) not in pytorchs):
                    table[name] = old

    return restore


def settings_state(optimizer: Any) -> Restore:
    """Return a function that puts back an optimizer's attributes and rates, which may change before its update."""
    groups = list(optimizer.param_groups)
    restores = list(map(keep_mapping, (vars(optimizer), *groups)))

    def restore() -> None:
        for each in restores:
            each()
        optimizer.param_groups[:] = groups

    return restore


def statistics_state(module: Any) -> Restore:
    """Return a function that resets a module's running statistics if they are not finite. It is for want of a copy."""

    def restore() -> None:
        if hasattr(module, "reset_running_stats") and not all(each.isfinite().all() for each in module.buffers()):
            _reset_statistics(module)

    return restore


def _reset_statistics(module: Any) -> None:
    if hasattr(module, "reset_running_stats") and all(map(has_elements, module.buffers())):
        module.reset_running_stats()


def _is_pytorchs(module: Any) -> bool:
    return type(module).__module__.startswith("torch.") or isinstance(module, torch.nn.parallel.DistributedDataParallel)
