"""How PyTorch says that memory has run out, and how much it has used."""

from __future__ import annotations

import torch

from gradviz.record.allocator import Allocator

_REFUSALS = (
    r"\bOutOfMemoryError\b",
    r"DefaultCPUAllocator: (can't allocate|not enough) memory",
    r"\b(CUDA|HIP|XPU|MPS backend)( error:)? out of memory",
    r"_STATUS_ALLOC_FAILED\b",  # cuBLAS and cuDNN allocate by themselves
)


def _device_peak() -> int:
    """The peak of the current accelerator. MPS keeps none, but also gives little back."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return 0
    if accelerator.type == "mps":
        return int(torch.mps.driver_allocated_memory())
    module = torch.get_device_module(accelerator)  # `torch.accelerator` has the figure from PyTorch 2.9 on
    return int((module if hasattr(module, "max_memory_allocated") else torch.accelerator).max_memory_allocated())


ALLOCATOR = Allocator("|".join(_REFUSALS), _device_peak)
