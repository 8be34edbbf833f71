"""PyTorch's words for the contract suite. `programs.py` says what a dialect must offer."""

import numpy as np
import torch
from torch import nn

import gradviz

PRELUDE = "import numpy as np\nimport torch"
GIVES_ZEROS_FOR_NONE = False
CODE = {
    "tanh": "torch.tanh({})",
    "sigmoid": "torch.sigmoid({})",
    "sin": "torch.sin({})",
    "relu": "torch.relu({})",
    "sqrt": "torch.sqrt({})",
    "log": "torch.log({})",
    "exp": "torch.exp({})",
    "acos": "torch.acos({})",
    "equal": "torch.eq({}, {})",
    "as_float": "({}).float()",
    "round": "torch.round({})",
    "mean": "torch.mean({})",
    "softmax": "torch.softmax({}, -1)",
    "reshape": "({}).reshape({})",
    "swap_first_axes": "({}).transpose(0, 1)",
    "sum_over": "({}).sum({}, keepdim=True)",
    "mean_over": "({}).mean({}, keepdim=True)",
    "softmax_over": "torch.softmax({}, {})",
    "look_up": "({})[{}]",
    "token_loss": "torch.nn.functional.cross_entropy({0}.flatten(0, -2), {1}.flatten())",
    "swap_last_axes": "({}).transpose(1, 2)",
    "log_softmax_over": "torch.log_softmax({}, {})",
    "log_softmax": "torch.log_softmax({}, -1)",
    "row_sums": "({}).sum(-1)",
    "clip": "torch.clamp({}, {}, {})",
    "where": "torch.where({}, {}, {})",
    "stop": "({}).detach()",
    "through_integers": "({}).int().float()",
    "one_hot_argmax": "torch.nn.functional.one_hot(torch.argmax({}, -1), 4).float()",
    "through_numpy": "torch.from_numpy(np.tanh(({}).numpy(force=True)))",
    "no_rule": "(({}) // 0.37)",
    "halves": "({}).chunk(2)",
    "moments": "torch.var_mean({}, 0)",
    "top_k": "torch.topk({}, 2)",
    "row_max": "({}).max(1)",
    "add_in_place": "{}.add_({})",
    "inverse": "torch.linalg.inv({})",
    "log_determinant": "torch.linalg.slogdet({})[1]",
    "noise": "torch.randn(4, 4)",
}
# `custom(x)` computes x * x, and its rule returns the expression `{}` of `x` and `upstream`.
CUSTOM_RULE = """
class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        return {}

custom = Custom.apply
"""


def parameter(array):
    return nn.Parameter(torch.tensor(array))


def constant(array):
    return torch.tensor(array)


def check(loss, parameters, x, **options):
    return gradviz.check(loss, parameters, x, wrt=parameters, **options)


def value(loss, parameters, x):
    return loss(parameters, x).item()


def gradients(loss, parameters, x):
    result = loss(parameters, x)
    if not result.requires_grad:
        return dict.fromkeys(parameters)
    found = torch.autograd.grad(result, list(parameters.values()), allow_unused=True)
    return {name: None if g is None else g.numpy(force=True) for name, g in zip(parameters, found, strict=True)}


def training(device="cpu"):
    """A seeded step with Adam, dropout and batch normalisation, and a function that reads all of its state."""
    torch.manual_seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)).to(device)
    optimizer, generator = torch.optim.Adam(model.parameters(), 0.01), torch.Generator().manual_seed(1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step():
        x = torch.randn(6, 4) + torch.from_numpy(np.random.randn(6, 4)).float() + torch.rand(6, 4, generator=generator)
        optimizer.zero_grad(set_to_none=False)
        (model(x.to(device)[torch.randperm(6, device=device)]) - 1).square().mean().backward()
        optimizer.step()
        schedule.step()

    def read_state():
        slots = [tensor for state in optimizer.state.values() for tensor in state.values()]
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), *slots]
        return [*(tensor.numpy(force=True) for tensor in tensors), np.array(schedule.get_last_lr())]

    return step, read_state


def descent(loss, parameters, rate):
    """A step of gradient descent on `parameters`, which takes `x` and returns the loss."""
    optimizer = torch.optim.SGD(parameters.values(), rate)

    def step(x):
        result = loss(parameters, x)
        result.backward()
        optimizer.step()
        optimizer.zero_grad()
        return result.item()

    return step


def training_on_logarithms(device="cpu"):
    """A seeded step on a batch, with Adam, dropout and batch normalisation, and a function that reads its state."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        features = torch.log(x)  # culprit
        loss = (model(features) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    def read_state():
        slots = [tensor for state in optimizer.state.values() for tensor in state.values()]
        return [tensor.numpy(force=True).copy() for tensor in (*model.state_dict().values(), *slots)]

    return step, read_state
