"""PyTorch's words for the contract suite, with every tensor on the test device."""

from functools import partial

import torch
from contract import torch_dialect as on_cpu
from contract.torch_dialect import *  # noqa: F403
from support.device import DEVICE

CODE = on_cpu.CODE | {
    "through_numpy": f"torch.tensor(np.tanh(({{}}).numpy(force=True)), device='{DEVICE}')",
    "noise": f"torch.randn(4, 4, device='{DEVICE}')",
}
training = partial(on_cpu.training, DEVICE)
training_on_logarithms = partial(on_cpu.training_on_logarithms, DEVICE)


def parameter(array):
    return torch.nn.Parameter(constant(array))


def constant(array):
    return torch.tensor(array, device=DEVICE)
