"""A PyTorch device other than the CPU, for machines that have none. `device.cpp` says what is real about it.

Importing this gives the whole process an accelerator, for good. So only the tests in `tests/device` import it, and
they run in a process of their own. The device has no autocast and no cuDNN, and says nothing about speed.
"""

import contextlib
import ctypes
import gc
import types

import torch
from support.device.build import built_library

DEVICE = "fake"


class Meters(ctypes.Structure):
    """What the device counts, and its two settings. Tests may write to any of them."""

    _fields_ = (
        ("syncs", ctypes.c_int64),  # How often the host waited for a value.
        ("bytes_to_host", ctypes.c_int64),
        ("kernels", ctypes.c_int64),
        ("live_bytes", ctypes.c_int64),
        ("peak_bytes", ctypes.c_int64),
        ("capacity", ctypes.c_int64),  # More live bytes than this raise `torch.OutOfMemoryError`. 0 is no limit.
        ("refuses_float64", ctypes.c_int64),  # As Apple's MPS does.
    )


_library = str(built_library())
torch.ops.load_library(_library)
meters = Meters.in_dll(ctypes.CDLL(_library), "meters")


def live_bytes():
    """The device memory that is in use, garbage aside."""
    gc.collect()
    return meters.live_bytes


@contextlib.contextmanager
def metered():
    """Yields an object that has, after the block, its `syncs`, `bytes_to_host`, `kernels` and `peak_bytes`.

    The peak includes what was in use before the block.
    """
    used = types.SimpleNamespace()
    meters.peak_bytes = live_bytes()
    before = {name: getattr(meters, name) for name in ("syncs", "bytes_to_host", "kernels")}
    try:
        yield used
    finally:
        vars(used).update({name: getattr(meters, name) - count for name, count in before.items()})
        used.peak_bytes = meters.peak_bytes


def _seed(seed):
    torch.ops.fake.set_rng_state(torch.Generator().manual_seed(seed).get_state())


def _register_module():
    """`torch.fake`, with what PyTorch asks of an accelerator's module."""
    module = types.ModuleType(f"torch.{DEVICE}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: contextlib.nullcontext(),
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: torch.ops.fake.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.ops.fake.set_rng_state(state),
        manual_seed=_seed,
        manual_seed_all=_seed,
        initial_seed=lambda: torch.Generator().set_state(torch.ops.fake.get_rng_state()).initial_seed(),
        mem_get_info=torch.accelerator.get_memory_info,
        max_memory_reserved=torch.accelerator.max_memory_reserved,
    )
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, module)


def through_cpu(op):
    """A kernel for the device that calls `op` on the CPU. Its trips to the host are not metered."""

    def kernel(*args, **kwargs):
        before = meters.syncs, meters.bytes_to_host
        result = op(*(arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)
        meters.syncs, meters.bytes_to_host = before
        if isinstance(result, torch.Tensor):
            return result.to(DEVICE)
        return tuple(None if part is None else part.to(DEVICE) for part in result)

    return kernel


def _convolution_backward(gradient, x, weight, *options):
    return torch.ops.aten.convolution_backward(gradient, x, weight, [weight.shape[0]], *options)


def _batch_norm(x, weight, bias, mean, variance, *options):
    # The schema of `native_batch_norm` does not say that it writes, so the running statistics would stay on the host.
    statistics = () if mean is None else (mean, variance)
    return torch.ops.aten._native_batch_norm_legit(x, weight, bias, *statistics, *options)


_register_module()
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("convolution_overrideable", through_cpu(torch.ops.aten.convolution), "PrivateUse1")
_kernels.impl("convolution_backward_overrideable", through_cpu(_convolution_backward), "PrivateUse1")
_kernels.impl("native_batch_norm", _batch_norm, "PrivateUse1")
for _key in ("Conjugate", "Negative"):  # Their fallbacks would resolve a view by copying it, without end.
    _kernels.impl("_copy_from", torch.library.fallthrough_kernel, _key)
