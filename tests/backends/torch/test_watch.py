"""`watch` on PyTorch: the step at which it stops, and the report of that step. A plain run is the oracle."""

import copy
import inspect
import math
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradviz
from gradviz.backends.torch.watching import norms as norm_reading
from gradviz.record import renewal


def batches(count, poisoned=None):
    generator = torch.Generator().manual_seed(1)
    data = [(torch.randn(8, 4, generator=generator), torch.randn(8, 1, generator=generator)) for _ in range(count)]
    if poisoned is not None:
        data[poisoned][0][3, 2] = math.nan
    return data


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def step_of(model, optimizer=None, loss_of=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)

    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(x, y) if loss_of else (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def train(step, data):
    return [step(*batch) for batch in data]


def stop_of(step, data):
    with pytest.raises(gradviz.BadStep) as caught:
        train(step, data)
    return caught.value


def cause(bad):
    """The first finding's kind, op and line of code."""
    finding = bad.report.findings[0]
    return finding.kind, bad.report.nodes[finding.node].op, finding.source.code


def test_the_replay_makes_the_same_draws():
    """The gradient is NaN only where dropout has dropped a whole row, and the loss depends on each draw."""

    def make():
        model, own = network(), torch.Generator().manual_seed(3)

        def loss_of(x, y):
            hidden = nn.functional.dropout(model[0](x), 0.3) * torch.rand(6, generator=own)
            return hidden.square().sum(1).sqrt().mean()

        optimizer = torch.optim.SGD(model[0].parameters(), 0.01)
        return lambda x, y: (own, step_of(model, optimizer, loss_of)(x, y))[1]

    losses = train(make(), batches(600))
    first = next(number for number, loss in enumerate(losses) if math.isnan(loss)) - 1
    bad = stop_of(gradviz.watch(make(), every=1000), batches(600))
    assert bad.step == first > 0
    assert bad.report.loss == pytest.approx(losses[first], rel=1e-6)
    assert cause(bad)[:2] == ("nonfinite_backward", "sqrt")


def test_a_backward_pass_that_raises():
    model, data = network(), batches(6)

    def loss_of(x, y):
        hidden = model[1](model[0](x))
        if x is data[4][0]:
            hidden += 1
        return (model[2](hidden) - y).square().mean()

    bad = stop_of(gradviz.watch(step_of(model, None, loss_of)), data)
    assert (bad.step, cause(bad)[::2]) == (4, ("backward_error", "hidden += 1"))
    assert "inplace" in str(bad.__cause__)


def test_any_other_exception_passes_through_and_leaves_no_hook():
    def hooks():
        table = vars(inspect.getmodule(torch.optim.Optimizer))["_global_optimizer_pre_hooks"]
        return dict(table), torch.autograd._engine_run_backward, torch.amp.GradScaler.scale

    before = hooks()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        gradviz.watch(step_of(network()))(torch.ones(8, 5), torch.ones(8, 1))
    assert hooks() == before


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_gradient_that_turns_nan_after_the_pass(by_hand):
    model, data = network(), batches(6)
    optimizer = None if by_hand else torch.optim.SGD(model.parameters(), 0.01)
    data[3][0].zero_()

    def step(x, y):
        (model(x) - y).square().mean().backward()
        for weight in model.parameters():
            weight.grad.data /= weight.grad.norm()
            if by_hand:
                weight.data -= 0.01 * weight.grad
        if not by_hand:
            optimizer.step()
        model.zero_grad()

    assert stop_of(gradviz.watch(step), data).step == 3
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float32, 1e-30), (torch.float16, 6e4)])
def test_a_gradient_whose_squares_leave_the_range_is_fine(dtype, size):
    weight = torch.zeros(4, dtype=dtype, requires_grad=True)
    watcher = gradviz.watch(lambda: (weight * size).sum().backward())
    watcher()
    assert watcher.history["weight"] == ([0], [pytest.approx(2 * size, rel=1e-3, abs=0)])


def test_on_a_device_a_large_models_step_waits_once_before_its_update_and_once_after(monkeypatch):
    """The CPU stands in for one: this shows the order of things, and nothing about a real device."""
    waits, fetched = [], norm_reading._fetched
    monkeypatch.setattr(norm_reading, "_are_on_host", lambda tensors: False)
    monkeypatch.setattr(
        norm_reading, "_fetched", lambda scalars: (waits.extend([1] * bool(scalars)), fetched(scalars))[1]
    )
    monkeypatch.setattr(renewal, "SMALL_MODEL", 0)
    monkeypatch.setattr(renewal, "HEAD_START", 0)
    monkeypatch.setattr(renewal, "SHARE_OF_TIME", 1e-9)
    model, data = network(), batches(6, poisoned=5)
    watcher = gradviz.watch(step_of(model))
    train(watcher, data[:2])
    waits.clear()
    train(watcher, data[2:5])
    assert len(waits) == 6
    assert stop_of(watcher, data[5:]).step == 5
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_sparse_gradients():
    table = nn.Embedding(10, 3, sparse=True)
    step = step_of(table, torch.optim.SparseAdam(table.parameters()), lambda x, y: (table(x) * y).sum())
    data = [(torch.tensor([1, 1, 5]), torch.tensor(factor)) for factor in (1.0, 1.0, math.inf)]
    watcher = gradviz.watch(step, every=1)
    assert stop_of(watcher, data).step == 2
    assert watcher.history["weight"][1][0] == pytest.approx(math.sqrt(3 * 2**2 + 3))


def test_functional_steps():
    model = network()
    parameters = {name: weight.detach() for name, weight in model.named_parameters()}

    def step(x, y):
        gradients = torch.func.grad(lambda p: (torch.func.functional_call(model, p, x) - y).square().mean())(parameters)
        for name, gradient in gradients.items():
            parameters[name] = parameters[name] - 0.01 * gradient

    watcher = gradviz.watch(step)
    assert stop_of(watcher, batches(6, poisoned=4)).step == 4
    assert {name: steps for name, (steps, _) in watcher.history.items()} == {
        f"parameters[{name!r}]": [0, 4] for name in parameters
    }
    assert all(weight.isfinite().all() for weight in parameters.values())


def test_the_gradient_of_an_input_is_no_fault():
    model = network()

    def loss_of(x, y):
        x = torch.zeros_like(x).requires_grad_()
        (slope,) = torch.autograd.grad(x.sqrt().sum(), x)
        return (model(x.sqrt() + slope.clamp(max=1)) - y).square().mean()

    watcher = gradviz.watch(step_of(model, None, loss_of))
    train(watcher, batches(3))
    assert list(watcher.history) == ["0", "2"]


def test_norms_are_named_as_check_names_the_parameters():
    encoder, head, gain = network(), nn.Linear(1, 1), torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters(), gain], 0.0)

    def step(x, y):
        optimizer.zero_grad()
        (gain * head(checkpoint(encoder[1:], encoder[0](x), use_reentrant=True)) - y).square().mean().backward()
        nn.utils.clip_grad_norm_(encoder.parameters(), 1e-3)
        optimizer.step()

    watcher, data = gradviz.watch(step, every=2), batches(3)
    train(watcher, data)
    layers = {}
    for name, parameter in gradviz.check(step, *data[2]).parameters.items():
        layers.setdefault(name.removesuffix(".weight").removesuffix(".bias"), []).append(parameter.norm)
    assert list(watcher.history) == ["encoder.0", "encoder.2", "head", "gain"]
    for layer, (steps, norms) in watcher.history.items():
        assert (steps, norms[1]) == ([0, 2], pytest.approx(math.hypot(*layers[layer]), rel=1e-5))


def test_misuse_is_refused_at_the_start():
    model = network()
    with pytest.raises(TypeError, match="is a module, which has no loss"):
        gradviz.watch(model)
    with pytest.raises(TypeError, match="wrt cannot be, or hold, a SGD"):
        gradviz.watch(step_of(model), wrt=torch.optim.SGD(model.parameters()))


def test_a_starved_parameter_is_warned_of_but_not_one_that_other_steps_train():
    model = nn.ModuleDict({name: nn.Linear(4, 1) for name in ("always", "sometimes", "never")})
    data = [(x, y, number % 2) for number, (x, y) in enumerate(batches(14))]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x, y, is_odd):
        optimizer.zero_grad()
        (model["always"](x) + (model["sometimes"](x) if is_odd else 0) - y).square().mean().backward()
        optimizer.step()

    with pytest.warns(RuntimeWarning, match=r"step 8, `never.weight` and `never.bias` had no gradient") as caught:
        train(gradviz.watch(step, every=2), data)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (torch.det, "`matrix`"),
        (lambda m: torch.slogdet(m.double())[1], "`matrix`"),
        (torch.inverse, "`matrix`"),
        (lambda m: torch.linalg.solve(m, torch.ones(2)), "`matrix`"),
        (lambda m: torch.linalg.cholesky(m * 2), r"that enters `cholesky` \(computed from `matrix`\)"),
    ],
)
def test_a_matrix_that_drifts_toward_singular(use, name):
    matrix = torch.eye(2, requires_grad=True)
    watcher = gradviz.watch(lambda: use(matrix).sum().backward(), every=1)
    with warnings.catch_warnings(action="error"):
        watcher()
    matrix.data[1, 1] = 1e-4
    with pytest.warns(RuntimeWarning, match=rf"step 1, the matrix {name} drifts .* is 1e\+04, up from 1\."):
        watcher()


def scaled_step(model, scaler, loss_of, **options):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, **options)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            output = model(x)
        scaler.scale(loss_of(output.float() - y)).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_skips_are_normal(fused):
    results = []
    for wrap in (lambda step: step, lambda step: gradviz.watch(step, every=1)):
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
        step = wrap(scaled_step(model, scaler, lambda error: error.square().mean(), fused=fused))
        train(step, batches(25))
        results.append((scaler.get_scale(), model[0].weight.tolist()))
    assert results[0] == results[1]
    assert results[0][0] < 2.0**20
    assert all(0.01 < norm < 10 for norm in step.history["0"][1])


@pytest.mark.parametrize("fused", [False, True])
def test_skips_that_persist_stop_the_run(fused):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    before = copy.deepcopy(model.state_dict())
    step = scaled_step(model, scaler, lambda error: (error * 0).square().sum().sqrt(), fused=fused)
    bad = stop_of(gradviz.watch(step), batches(40))
    assert "skipped" in str(bad)
    assert "The step was undone." in str(bad)
    assert cause(bad)[:2] == ("nonfinite_backward", "sqrt")
    assert scaler.get_scale() == 2.0 ** (16 - bad.step)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_bad_loss_stops_a_scaled_run_at_once():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=4.0)
    watcher = gradviz.watch(scaled_step(model, scaler, lambda error: error.square().mean()))
    assert stop_of(watcher, batches(5, poisoned=3)).step == 3
    train(watcher, batches(2))
    assert (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (4.0, 5)


@pytest.mark.parametrize("whole", [False, True], ids=["model", "step"])
def test_compiled_code_stays_compiled_and_is_compiled_once(whole):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (runs.append(graph), graph(*args))[1]

    model = network()
    step = torch.compile(step_of(model), backend=backend) if whole else step_of(torch.compile(model, backend=backend))
    data, watcher = batches(8, poisoned=7), gradviz.watch(step, every=2)
    try:
        train(watcher, data[:2])
        compiled, ran = len(graphs), len(runs)
        train(watcher, data[2:7])
        assert len(graphs) == compiled
        assert len(runs) >= ran + 5
        bad = stop_of(watcher, data[7:])
    finally:
        torch.compiler.reset()
    assert (bad.step, cause(bad)[0]) == (7, "nonfinite_forward")
    assert list(watcher.history) == ["0", "2"]


@pytest.mark.parametrize("compiled", ["nothing", "model", "step"])
def test_a_watched_run_equals_a_plain_one_and_sets_no_generator(compiled, monkeypatch):
    """On CUDA, setting a generator, even to its own state, makes cuDNN's dropout draw other masks."""
    monkeypatch.setattr(renewal, "SMALL_MODEL", 0)

    def run(wrap):
        model = nn.Sequential(network(), nn.Dropout(0.3))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        step = step_of(torch.compile(model, backend="aot_eager") if compiled == "model" else model, optimizer)
        step = wrap(torch.compile(step, backend="aot_eager") if compiled == "step" else step)
        with monkeypatch.context() as patch:
            if compiled == "nothing":  # compiling sets it too
                patch.setattr(torch, "set_rng_state", lambda state: pytest.fail("set"))
            losses = train(step, batches(6))
        torch.compiler.reset()
        return losses, [weight.tolist() for weight in model.parameters()], torch.get_rng_state().tolist()

    assert run(lambda step: gradviz.watch(step, every=4)) == run(lambda step: step)


def test_a_target_network_that_no_optimizer_holds_is_not_idle():
    model = nn.ModuleDict({"online": network(), "target": network()})
    optimizer = torch.optim.SGD(model["online"].parameters(), 0.01)
    watcher = gradviz.watch(step_of(model, optimizer, lambda x, y: (model["online"](x) - y).square().mean()), every=1)
    with warnings.catch_warnings(action="error"):
        train(watcher, batches(8))
    assert list(watcher.history) == ["online.0", "online.2"]
