"""Nothing is lost. In each form of step, a watched run that meets a bad batch equals a plain run without that batch."""

import copy
import math
import re
import types

import pytest
import torch
from torch import nn

import gradviz
from gradviz.backends.torch.watching import fallback
from gradviz.record import renewal
from gradviz.record.run import is_checking

STEPS = 7


def network(outputs=1):
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, outputs))


def error(model, x, y):
    return (model(x) - y).square().mean()


def plain():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(number, x, y):
        if number:
            scheduler.step()
        optimizer.zero_grad()
        error(model, x, y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    return step, [model, optimizer, scheduler]


def accumulating():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(number, x, y):
        error(model, x, y).backward()
        if number % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    return step, [model, optimizer]


def adversarial():
    """The critic is updated before the pass that goes bad, which only some steps take."""
    maker, critic = network(4), network()
    making, judging = (torch.optim.Adam(model.parameters(), 0.01) for model in (maker, critic))

    def step(number, x, y):
        judging.zero_grad()
        (critic(maker(torch.randn(8, 4)).detach()) - critic(x)).mean().backward()
        judging.step()
        for weight in critic.parameters():
            weight.data.clamp_(-0.3, 0.3)
        if number % 4 == 0:
            making.zero_grad()
            (critic(maker(torch.randn(8, 4))) * y).mean().backward()
            making.step()

    return step, [maker, critic, making, judging]


def twice():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(number, x, y):
        for target in (0, y):
            optimizer.zero_grad()
            error(model, x, target).backward()
            optimizer.step()

    return step, [model, optimizer]


def by_hand():
    model = network()
    speeds = [torch.zeros_like(weight) for weight in model.parameters()]

    def step(number, x, y):
        for target in (0, y):
            gradients = torch.autograd.grad(error(model, x, target), list(model.parameters()))
            for weight, speed, gradient in zip(model.parameters(), speeds, gradients, strict=True):
                weight.data -= 0.01 * speed.mul_(0.9).add_(gradient)

    return step, [model, speeds]


def rebinding():
    weight, others = torch.randn(4, 1, requires_grad=True), {"bias": torch.zeros(1, requires_grad=True)}

    def step(number, x, y):
        nonlocal weight
        (x @ weight + others["bias"] - y).square().mean().backward()
        weight, others["bias"] = ((w - 0.1 * w.grad).detach().requires_grad_() for w in (weight, others["bias"]))

    return step, [lambda: weight, others]


def edited_first():
    """A teacher's average, a decay by hand and the batch itself are all written before the pass."""
    model = network()
    teacher = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(number, x, y):
        x *= 2
        for own, theirs in zip(model.parameters(), teacher.parameters(), strict=True):
            theirs.data.lerp_(own.data.mul_(0.99), 0.1)
        optimizer.zero_grad()
        error(model, x, y + teacher(x)).backward()
        optimizer.step()

    return step, [model, teacher]


def with_closure():
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)

    def step(number, x, y):
        def closure():
            optimizer.zero_grad()
            loss = error(model, x, y)
            loss.backward()
            return loss

        optimizer.step(closure)

    return step, [model, optimizer]


def one_closure():
    """As Lightning steps."""
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(number, x, y):
        optimizer.step(closure=lambda: (optimizer.zero_grad(), error(model, x, y).backward()))

    return step, [model, optimizer]


def inside_the_pass():
    model = network()
    optimizers = {weight: torch.optim.Adam([weight], 0.01) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        weight.grad = None

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    return lambda number, x, y: error(model, x, y).backward(), [model, *optimizers.values()]


def only_backward():
    model = network()
    return lambda number, x, y: error(model, x, y).backward(), [model]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.calls = nn.RNNCell(5, 1), None, 0
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        hidden = self.cell(x, self.hidden)
        self.hidden, self.calls, self.mean = hidden.detach(), self.calls + 1, self.mean + x.mean()
        return hidden


def carrying():
    model = Recurrent()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(number, x, y):
        optimizer.zero_grad()
        error(model, torch.cat([x, y], 1), 0).backward()
        optimizer.step()

    return step, [model, lambda: [model.hidden, model.calls]]


def out_of_sight():
    """As where the model is a global of another file."""
    step, state = plain()
    library = types.ModuleType("library")
    library.step = step
    return lambda *args: library.step(*args), state


FORMS = [plain, accumulating, adversarial, twice, by_hand, rebinding, edited_first, with_closure]
FORMS += [one_closure, inside_the_pass, only_backward, carrying, out_of_sight]
# Keeping the old gradients that these throw away would cost a large model as much memory as its weights.
DROP_GRADIENTS_FIRST = [plain, one_closure, edited_first, carrying, out_of_sight]


def contents(item):
    """As nested lists and dicts, in which a NaN equals nothing."""
    if isinstance(item, nn.Module):
        return contents([item.state_dict(), [weight.grad for weight in item.parameters()]])
    if hasattr(item, "state_dict") or callable(item):
        return contents(getattr(item, "state_dict", item)())
    if isinstance(item, dict):
        return {key: contents(part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return [contents(part) for part in item]
    return item.tolist() if isinstance(item, torch.Tensor) else item


def batch(number):
    generator = torch.Generator().manual_seed(number)
    return number, torch.randn(8, 4, generator=generator), torch.randn(8, 1, generator=generator)


def poisoned(number):
    _, x, y = batch(number)
    return number, x, y.index_fill(0, torch.tensor(2), math.nan)


@pytest.fixture
def large(monkeypatch):
    """Treats the models as if they were too large to be copied without need."""
    monkeypatch.setattr(renewal, "SMALL_MODEL", 0)
    monkeypatch.setattr(renewal, "HEAD_START", 0)
    monkeypatch.setattr(renewal, "SHARE_OF_TIME", 1e-9)


@pytest.mark.parametrize(("bad_at", "is_large"), [(0, False), (4, False), (4, True)])
@pytest.mark.parametrize("form", FORMS)
def test_nothing_is_lost(form, bad_at, is_large, request):
    if is_large:
        request.getfixturevalue("large")
    torch.manual_seed(0)
    step, state = form()
    expected = []
    for number in range(STEPS):
        expected.append(contents([state, torch.get_rng_state()]))
        if number == bad_at and is_large and form in DROP_GRADIENTS_FIRST:
            expected[-1][0][0][1] = [None] * len(expected[-1][0][0][1])
        step(*batch(number))
    expected.append(contents(state))

    torch.manual_seed(0)
    step, state = form()
    watcher = gradviz.watch(step)
    for number in range(STEPS):
        if number == bad_at:
            given = poisoned(number)
            with pytest.raises(gradviz.BadStep, match=rf"At step {number}, .* The step was undone\.") as caught:
                watcher(*given)
            assert caught.value.report.findings[0].kind == "nonfinite_forward"
            assert contents([state, torch.get_rng_state()]) == expected[number]
            assert given[1].equal(batch(number)[1])
        watcher(*batch(number))
    assert contents(state) == expected[-1]


def test_a_model_that_is_new_or_lazy_at_the_bad_step_keeps_its_statistics():
    watcher = gradviz.watch(lambda model, x: model(x).sum().backward())
    for norm in (nn.BatchNorm1d(4), nn.LazyBatchNorm1d()):
        watcher(nn.BatchNorm1d(4), torch.randn(8, 4))
        with pytest.raises(gradviz.BadStep):
            watcher(norm, torch.full((8, 4), math.nan))
        assert contents(list(norm.buffers())) == [[0] * 4, [1] * 4, 0]


@pytest.mark.parametrize("has_closure", [False, True])
def test_a_plain_step_of_a_large_model_copies_nothing_and_reads_the_model_twice(large, has_closure):
    model = nn.Linear(500, 500)
    optimizer = torch.optim.Adam(model.parameters())

    def closure():
        optimizer.zero_grad()
        model(torch.ones(500)).sum().backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.5)

    def step():
        optimizer.step(closure if has_closure else closure())

    class Work(torch.utils._python_dispatch.TorchDispatchMode):
        copied = read = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if any(word in str(function) for word in ("copy_", "clone", "norm")):
                size = sum(each.numel() for each in (args[0] if type(args[0]) is list else args[:1]))
                self.read += size * ("norm" in str(function))
                self.copied += size * ("norm" not in str(function))
            return function(*args, **(kwargs or {}))

    watcher, counts = gradviz.watch(step), []
    for _ in range(3):
        with Work() as work:
            watcher()
        counts.append(work)
    assert counts[2].copied < 500 < 500 * 500 <= counts[0].copied
    assert counts[2].read == 2 * 500 * 501


class Mishaps:
    """A regular training, in which one step does something that none before it has done."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.saved = []

    def step(self, number, mishap=None):
        (_, x, y), weight = batch(number), self.model[0].weight
        if mishap == "write by hand":
            weight.detach().mul_(0.5)
        if mishap == "write through data" and not is_checking():  # a replay of it would be said to start from a NaN
            weight.data[0, 0] = math.nan
        self.optimizer.zero_grad()
        error(self.model, x, poisoned(number)[2] if mishap == "write by hand" else y).backward()
        if mishap in ("gradient", "state"):
            weight.grad.data[0, 0] = math.nan if mishap == "gradient" else 1e30
        if mishap == "update":
            self.optimizer.param_groups[0]["lr"] = math.nan
        self.optimizer.step()
        self.saved.append(contents(list(self.model.parameters())))
        if mishap == "write afterwards":
            weight.detach().div_(0)
        if mishap == "second update":
            error(self.model, *poisoned(number)[1:]).backward()
            self.optimizer.step()
        self.scheduler.step()

    def state(self):
        return contents([self.model.state_dict(), self.optimizer, self.scheduler])

    @classmethod
    def state_before(cls, number):
        plain = cls()
        for each in range(number):
            plain.step(each)
        return plain.state()


MISHAPS = ["second update", "write by hand", "write through data", "write afterwards", "gradient", "update"]


@pytest.mark.parametrize(("share_of_time", "back_to"), [(1e-9, 1), (1e9, 5)])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_large_model_goes_back_to_the_step_that_is_named(large, monkeypatch, mishap, share_of_time, back_to):
    monkeypatch.setattr(renewal, "SHARE_OF_TIME", share_of_time)
    training = Mishaps()
    watcher = gradviz.watch(training.step)
    for number in range(5):
        watcher(number)
    with pytest.raises(gradviz.BadStep, match=rf"At step 5, .* from before step {back_to}\.") as caught:
        watcher(5, mishap)
    assert "in part" not in str(caught.value)
    assert training.state() == Mishaps.state_before(back_to)
    assert "nan" not in str(training.saved)
    for number in range(back_to, 7):
        watcher(number)
    assert training.state() == Mishaps.state_before(7)


def test_an_older_state_does_not_take_back_a_checkpoint_that_was_loaded(large):
    training = Mishaps()
    watcher = gradviz.watch(training.step)
    for number in range(4):
        watcher(number)
    training.model.load_state_dict(Mishaps().model.state_dict())
    before = training.state()
    watcher(4)
    with pytest.raises(gradviz.BadStep, match=r"from before step 4\."):
        watcher(5, "update")
    assert training.state() == before


def test_a_host_without_room_for_a_copy_is_not_filled_and_that_is_said(large, monkeypatch):
    monkeypatch.setattr(renewal, "_free_memory", lambda: 100)
    training = Mishaps()
    watcher = gradviz.watch(training.step)
    for number in range(3):
        watcher(number)
    with pytest.raises(gradviz.BadStep, match=r"The step was undone\."):
        watcher(3, "gradient")
    assert training.state() == Mishaps.state_before(3)
    with pytest.raises(gradviz.BadStep, match="no room for a copy"):
        watcher(3, "update")


@pytest.mark.parametrize("is_large", [False, True])
def test_a_huge_gradient_that_leaves_adam_stuck_is_a_bad_step(is_large, request):
    if is_large:
        request.getfixturevalue("large")
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def step(size):
        optimizer.zero_grad()
        model(torch.full((4,), size)).sum().backward()
        optimizer.step()

    watcher, states = gradviz.watch(step), []
    for _ in range(4):
        states.append(contents([model.state_dict(), optimizer]))
        watcher(1.0)
    states.append(contents([model.state_dict(), optimizer]))
    with pytest.raises(gradviz.BadStep, match=r"At step 4, the update made the optimizer's state NaN or Inf"):
        watcher(1e30)
    assert contents([model.state_dict(), optimizer]) == states[1 if is_large else 4]
    step(1e30)
    assert model.weight.isfinite().all()
    assert optimizer.state[model.weight]["exp_avg_sq"].isinf().all()


def test_float16_adam_stops_at_its_own_update_and_is_explained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).half()
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(16, 4).half()
    before = contents([model, optimizer])

    def step():
        (model(x) - 1).square().mean().backward()
        optimizer.step()

    with pytest.raises(gradviz.BadStep, match="At step 0, the update made a weight NaN or Inf") as caught:
        gradviz.watch(step)()
    finding = caught.value.report.findings[0]
    assert (finding.kind, finding.source.code) == ("step_size", "optimizer.step()")
    assert "eps" in finding.fix
    assert contents([model, optimizer]) == before


@pytest.mark.parametrize("is_large", [False, True])
def test_a_mask_of_minus_infinity_in_a_weight_is_no_fault(is_large, request):
    if is_large:
        request.getfixturevalue("large")
    model = nn.Linear(4, 3)
    model.bias.data[0] = -math.inf
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        (loss := model(torch.ones(4)).softmax(0)[1]).backward()
        optimizer.step()
        return loss.item()

    watcher = gradviz.watch(step, every=2)
    losses = [watcher() for _ in range(5)]
    assert losses[-1] < losses[0]


def test_a_model_just_too_large_to_copy_at_every_step_loses_no_early_step():
    model = nn.Sequential(nn.Linear(4, 1200), nn.Linear(1200, 1200), nn.Linear(1200, 1))
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(2, 4)

    def step(number):
        for root in (torch.square, torch.sqrt)[: 1 + (number == 5)]:
            optimizer.zero_grad()
            root(model(x) * (root is torch.square)).mean().backward()
            optimizer.step()

    watcher = gradviz.watch(step)
    with pytest.raises(gradviz.BadStep, match=r"At step 5, .* The step was undone\."):
        for number in range(9):
            before = model[1].weight.clone()
            watcher(number)
    assert before.equal(model[1].weight)


@pytest.mark.parametrize(
    ("when", "start", "size"),
    [("after", 0, "small"), ("after", 0, "large"), ("before", 5, "large"), ("after", 0, "huge")],
)
def test_a_target_network_that_turns_nan_is_put_back_too(when, start, size, request, monkeypatch):
    if size != "small":
        request.getfixturevalue("large")
    if size == "huge":
        monkeypatch.setattr(fallback, "_LARGEST_FROZEN", 0)
        monkeypatch.setattr(renewal, "SHARE_OF_TIME", 1e9)
    model, target = nn.Linear(4, 1), nn.Linear(4, 1).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def follow(number):
        if number >= start:
            target.weight.data.lerp_(model.weight.data, math.nan if number == 5 else 0.1)

    def step(number, x, y):
        if when == "before":
            follow(number)
        optimizer.zero_grad()
        error(model, x, y + target(x)).backward()
        optimizer.step()
        if when == "after":
            follow(number)

    watcher, states = gradviz.watch(step), []
    with pytest.raises(gradviz.BadStep) as caught:
        for number in range(STEPS):
            states.append(contents([model.state_dict(), target.state_dict()]))
            watcher(*batch(number))
    named = int(re.search(r"The weights are those from before step (\d)", str(caught.value))[1])
    assert contents([model.state_dict(), target.state_dict()]) == states[named]
    assert target.weight.isfinite().all()


@pytest.mark.parametrize(("when", "is_large"), [("after", False), ("before", True), ("after", True)])
def test_running_statistics_that_turn_nan_under_a_finite_loss_are_put_back(when, is_large, request):
    if is_large:
        request.getfixturevalue("large")
    train, (model, *_) = plain()

    def step(number, x, y):
        if when == "after":
            train(number, x, y)
        with torch.no_grad():
            model(x * (math.nan if number == 4 else 1))
        if when == "before":
            train(number, x, y)

    watcher, states = gradviz.watch(step, every=3), []
    with pytest.raises(gradviz.BadStep) as caught:
        for number in range(STEPS):
            states.append(contents(model.state_dict()))
            watcher(*batch(number))
    named = int(re.search(r"The weights are those from before step (\d)", str(caught.value))[1])
    assert named <= 4 and contents(model.state_dict()) == states[named]
