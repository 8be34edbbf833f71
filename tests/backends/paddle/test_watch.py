"""`watch` in dynamic mode. The oracle is the same run without a watcher."""

import contextlib

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp.auto_cast import amp_global_state

import gradviz
from gradviz.errors import UsageError
from gradviz.record import renewal

POISONED = 57


class Job:
    def __init__(self, compiled=False):
        paddle.seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))
        self.schedule = paddle.optimizer.lr.ExponentialDecay(0.01, 0.99)
        self.optimizer = paddle.optimizer.Adam(self.schedule, parameters=self.model.parameters())
        if compiled:
            paddle.jit.to_static(self.model, full_graph=True, backend=None)

    def step(self, x):
        self.schedule.step()
        loss = (self.model(paddle.log(x)) - 1).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss.item()

    def state(self):
        slots = [item for item in self.optimizer.state_dict().values() if paddle.is_tensor(item)]
        return [*(tensor.numpy() for tensor in (*self.model.state_dict().values(), *slots)), self.schedule.last_lr]


def batches(count, poisoned=None):
    arrays = np.random.default_rng(0).uniform(0.5, 2, (count, 6, 4)).astype("float32")
    if poisoned is not None:
        arrays[poisoned, 2, 1] = -1
    return [paddle.to_tensor(array) for array in arrays]


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one, other)


def until_bad(step, data):
    with pytest.raises(gradviz.BadStep) as caught:
        for batch in data:
            step(batch)
    return caught.value


def test_a_poisoned_batch_under_to_static_is_caught_and_nothing_is_lost():
    job, data = Job(compiled=True), batches(70, POISONED)
    watcher = gradviz.watch(job.step, every=10)
    bad = until_bad(watcher, data)
    finding = bad.report.findings[0]
    assert (bad.step, finding.kind, bad.report.nodes[finding.node].op) == (POISONED, "nonfinite_forward", "log")
    assert "paddle.log(x)" in finding.source.code and "[2, 1]" in finding.message
    at_the_stop = job.state()
    losses = [watcher(batch) for batch in data[POISONED + 1 :]]
    plain = Job(compiled=True)
    for batch in data[:POISONED]:
        plain.step(batch)
    assert_same(at_the_stop, plain.state())
    assert [plain.step(batch) for batch in data[POISONED + 1 :]] == losses


def test_the_history_is_by_layer():
    job, data = Job(), batches(12)
    watcher = gradviz.watch(job.step, every=5)
    for batch in data:
        watcher(batch)
    first = Job()
    (first.model(paddle.log(data[0])) - 1).square().mean().backward()
    steps, norms = watcher.history["4"]
    assert steps == [0, 5, 10] and set(watcher.history) == {"0", "1", "4"}
    assert norms[0] == pytest.approx(np.hypot(*(np.linalg.norm(p.grad) for p in first.model[4].parameters())), rel=1e-5)


def test_the_first_of_two_updates_is_undone_too():
    def job():
        paddle.seed(0)
        critic, generator = nn.Linear(4, 1), nn.Linear(4, 4)
        first, second = (paddle.optimizer.Adam(0.01, parameters=net.parameters()) for net in (critic, generator))

        def step(x):
            first.clear_grad()
            critic(x).square().mean().backward()
            first.step()
            second.clear_grad()
            critic(generator(paddle.sqrt(x))).mean().backward()
            second.step()

        return step, lambda: [t.numpy() for t in (*critic.parameters(), *first.state_dict().values())]

    (step, state), (plain, plain_state), data = job(), job(), batches(9, 7)
    assert until_bad(gradviz.watch(step), data).step == 7
    for batch in data[:7]:
        plain(batch)
    assert_same(state(), plain_state())


def test_accumulated_gradients_are_kept():
    model, data = nn.Linear(4, 1), batches(4, 3)

    def step(x):
        model(paddle.log(x)).sum().backward()

    until_bad(gradviz.watch(step), data)
    expected = sum(np.log(batch.numpy()).sum(axis=0) for batch in data[:3])
    np.testing.assert_allclose(model.weight.grad.numpy()[:, 0], expected, rtol=1e-5)


def test_a_backward_pass_that_raises():
    model = nn.Linear(4, 4)

    def step(number):
        h = paddle.exp(model(paddle.ones([1, 4])))
        if number == 3:
            h.add_(h)
        h.sum().backward()

    bad = until_bad(gradviz.watch(step), range(5))
    assert (bad.step, bad.report.findings[0].source.code) == (3, "h.add_(h)")


def test_a_model_that_no_name_leads_to_and_another_that_is_spoiled():
    spoiled, hidden = nn.Linear(1, 1), (lambda model: lambda x: model(x))(nn.Sequential(nn.Linear(4, 1)))
    spoiled(paddle.full([1], np.nan)).backward()

    def step(x):
        assert spoiled.training
        paddle.sqrt(hidden(x) * 0 + x.min().clip(0)).mean().backward()

    assert until_bad(gradviz.watch(step), batches(5, 4)).step == 4


def test_it_warns_of_an_idle_layer_and_of_a_drifting_matrix():
    model = nn.LayerDict({"used": nn.Linear(2, 1), "idle": nn.Linear(2, 1)})

    def step(number):
        matrix = paddle.diag(paddle.to_tensor([1.0, 0.1**number]))
        model["used"](paddle.linalg.inv(matrix)).tanh().mean().backward()

    watcher = gradviz.watch(step, every=1)
    with pytest.warns(RuntimeWarning) as caught:
        for number in range(8):
            watcher(number)
    messages = [str(warning.message) for warning in caught]
    assert sum("`idle.weight`" in message for message in messages) == 1
    assert sum("enters `inverse`" in message and "singular" in message for message in messages) == 1


def test_steps_that_a_scaler_skips_are_normal():
    model = nn.Linear(4, 1)
    # Paddle switches a scaler off on a CPU, though its kernels run there.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(paddle.base.framework._dygraph_tracer()._expected_place), "is_gpu_place", lambda _: True)
        scaler = paddle.amp.GradScaler(init_loss_scaling=2.0**100, use_dynamic_loss_scaling=False)
        patch.undo()
        patch.setattr(amp_global_state(), "amp_dtype", "float16")
        optimizer, before = paddle.optimizer.SGD(0.01, model.parameters()), model.weight.numpy()

        def step(x):
            scaler.scale(model(x).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()

        watcher = gradviz.watch(step)
        watcher(batches(1)[0] * 1e12)
        assert_same([model.weight.numpy()], [before])
        for batch in batches(2):
            watcher(batch)
    assert np.isfinite(model.weight.numpy()).all() and (model.weight.numpy() != before).all()


def test_what_cannot_be_watched_says_what_to_do():
    with pytest.raises(UsageError, match="pass the function"):
        gradviz.watch(nn.Linear(1, 1))
    paddle.enable_static()
    executor = paddle.static.Executor()
    with pytest.raises(UsageError, match=r"check\(loss, inputs=feed\)"):
        gradviz.watch(lambda feed: executor.run(feed=feed))


class Gan:
    """Each call trains one of two networks, at one line. The generator's turn is the last of each round."""

    def __init__(self, turns=2, by_hand=False, middle=lambda fake, number: fake):
        paddle.seed(0)
        self.critic, self.generator = nn.Linear(4, 1), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.networks, self.turns, self.middle = [self.critic, self.generator], turns, middle
        self.optimizers = (
            [] if by_hand else [paddle.optimizer.Adam(0.01, parameters=n.parameters()) for n in self.networks]
        )

    def step(self, number):
        turn = int(number % self.turns == self.turns - 1)
        fake = self.generator(paddle.randn([6, 4]))
        (self.critic(self.middle(fake, number) if turn else fake.detach()) - turn).square().mean().backward()
        if self.optimizers:
            self.optimizers[turn].step()
        else:
            for weight in self.networks[turn].parameters():
                weight.set_value(weight - 0.01 * weight.grad)
        for network in self.networks:
            network.clear_gradients()


@pytest.mark.parametrize("has_wrt", [False, True])
@pytest.mark.parametrize(("turns", "every", "by_hand"), [(2, 2, False), (7, 1, False), (2, 2, True), (2, 3, True)])
def test_a_network_that_waits_for_its_turn_is_not_idle(turns, every, by_hand, has_wrt, recwarn):
    gan = Gan(turns, by_hand)
    watcher, before = (
        gradviz.watch(gan.step, wrt=gan.networks if has_wrt else None, every=every),
        gan.generator[0].weight.numpy(),
    )
    for number in range(21):
        watcher(number)
    assert (gan.generator[0].weight.numpy() != before).all()
    assert not [str(warning.message) for warning in recwarn if warning.category is RuntimeWarning]
    assert all(all(norms[1:]) for _, norms in watcher.history.values())


@pytest.mark.parametrize("has_wrt", [False, True])
def test_a_network_that_gets_nothing_in_its_turn_is_idle(has_wrt):
    gan = Gan(middle=lambda fake, number: fake.detach())
    watcher = gradviz.watch(gan.step, wrt=gan.networks if has_wrt else None, every=1)
    with pytest.warns(RuntimeWarning, match=r"0\.weight.* had no gradient"):
        for number in range(12):
            watcher(number)
    assert gan.generator[0].weight.grad is None


@pytest.mark.parametrize("bad", [1, 5])
def test_a_network_that_no_sampled_step_trains_is_guarded(bad):
    def middle(fake, number):
        return paddle.sqrt(fake * 0) if number == bad else fake

    gan, plain = Gan(middle=middle), Gan(middle=middle)
    paddle.seed(1)
    assert until_bad(gradviz.watch(gan.step), range(9)).step == bad
    paddle.seed(1)
    for number in range(bad):
        plain.step(number)
    assert_same(gan.generator.parameters(), plain.generator.parameters())
    plain.step(bad)
    assert np.isnan(plain.generator[0].weight.numpy()).all()


@pytest.mark.parametrize("wrap", [paddle.Model, lambda layer: {"head": layer.parameters()}, lambda layer: [[layer]]])
def test_wrt_may_be_a_model_or_a_nest(wrap):
    job = Job()
    watcher = gradviz.watch(job.step, wrt=wrap(job.model[4]))
    watcher(batches(1)[0])
    plain = Job()
    (plain.model(paddle.log(batches(1)[0])) - 1).square().mean().backward()
    expected = np.hypot(*(np.linalg.norm(p.grad) for p in plain.model[4].parameters()))
    assert np.linalg.norm([norms[0] for _, norms in watcher.history.values()]) == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def large(monkeypatch):
    """Treats the models as if they were too large to be copied without need."""
    monkeypatch.setattr(renewal, "SMALL_MODEL", 0)
    monkeypatch.setattr(renewal, "HEAD_START", 0)


class Mishaps(Job):
    """A regular training, in which one step does something that none before it has done."""

    def step(self, x, mishap=None):
        weight = self.model[0].weight
        if mishap == "write by hand":
            weight.set_value(weight * 0.5)
        self.schedule.step()
        (self.model(paddle.log(-x if mishap == "write by hand" else x)) - 1).square().mean().backward()
        if mishap == "update":
            self.schedule.last_lr = float("nan")
        self.optimizer.step()
        self.has_saved_nan = not weight.isfinite().all()
        self.optimizer.clear_grad()
        if mishap == "second update":
            self.step(-x)


@pytest.mark.parametrize(("share_of_time", "back_to"), [(1e-9, 1), (1e9, 5)])
@pytest.mark.parametrize("mishap", ["update", "second update", "write by hand"])
def test_a_large_model_goes_back_to_the_step_that_is_named(large, monkeypatch, mishap, share_of_time, back_to):
    monkeypatch.setattr(renewal, "SHARE_OF_TIME", share_of_time)
    job, data, states = Mishaps(), batches(6), []
    watcher = gradviz.watch(job.step)
    for batch in data[:5]:
        states.append(job.state())
        watcher(batch)
    states.append(job.state())
    with pytest.raises(gradviz.BadStep, match=rf"At step 5, .* from before step {back_to}\."):
        watcher(data[5], mishap)
    assert_same(job.state(), states[back_to])
    assert not job.has_saved_nan
    assert watcher(data[5]) is None


def test_a_large_model_that_is_decayed_by_hand_at_each_step_is_undone_exactly(large, monkeypatch):
    monkeypatch.setattr(renewal, "SHARE_OF_TIME", 1e-9)
    job, data = Job(), batches(6, 5)

    def step(x):
        job.model[0].weight.set_value(job.model[0].weight * 0.9)
        job.step(x)

    watcher = gradviz.watch(step)
    for batch in data[:5]:
        watcher(batch)
    before = job.state()
    assert "The step was undone." in str(until_bad(watcher, data[5:]))
    assert_same(job.state(), before)


def test_a_huge_gradient_that_leaves_adam_stuck_is_a_bad_step(large):
    model = nn.Linear(4, 1)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())

    def step(size):
        model(paddle.full([4], size)).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    bad = until_bad(gradviz.watch(step), [1.0, 1.0, 1.0, 1e30])
    assert "At step 3, the update made the optimizer's state NaN or Inf" in str(bad)
    assert all(tensor.isfinite().all() for tensor in optimizer.state_dict().values())


@pytest.mark.parametrize(
    ("when", "is_large", "back_to"), [("after", False, 5), ("after", True, 1), ("before", True, 1)]
)
def test_a_target_network_that_turns_nan_is_put_back_too(when, is_large, back_to, request, monkeypatch):
    if is_large:
        request.getfixturevalue("large")
        monkeypatch.setattr(renewal, "SHARE_OF_TIME", 1e-9)
    model, target = nn.Linear(4, 1), nn.Linear(4, 1)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    target.weight.stop_gradient = target.bias.stop_gradient = True
    x, states = batches(1)[0], []

    def step(number):
        if (when, number) == ("before", 5):
            target.weight.set_value(target.weight * float("nan"))
        (model(x) - target(x)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        if (when, number) == ("after", 5):
            target.weight.set_value(target.weight * float("nan"))

    watcher = gradviz.watch(step)
    with pytest.raises(gradviz.BadStep, match=rf"The weights are those from before step {back_to}\."):
        for number in range(7):
            states.append([model.weight.numpy(), target.weight.numpy()])
            watcher(number)
    assert_same([model.weight.numpy(), target.weight.numpy()], states[back_to])


def fitted(rows, accumulation, is_watched):
    """Gives the job after `Model.fit` on these rows, and the BadStep if there was one."""
    job = Job()
    model = paddle.Model(job.model)
    model.prepare(job.optimizer, nn.MSELoss())
    data = paddle.io.TensorDataset([paddle.to_tensor(rows), paddle.ones([len(rows), 1])])
    try:
        with gradviz.watch(model) if is_watched else contextlib.nullcontext():
            model.fit(data, batch_size=4, shuffle=False, verbose=0, accumulate_grad_batches=accumulation)
    except gradviz.BadStep as bad:
        return job, bad
    return job, None


@pytest.mark.parametrize("accumulation", [1, 2])
def test_fit_trains_as_without_a_watcher_and_stops_at_the_bad_batch(accumulation):
    rows = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
    rows[25, 1] = np.nan
    expected = fitted(rows[:24], accumulation, is_watched=False)[0].state()
    assert_same(fitted(rows[:24], accumulation, is_watched=True)[0].state(), expected)
    job, bad = fitted(rows, accumulation, is_watched=True)
    assert bad.step == 6 // accumulation
    assert "first at [1, 1]" in str(bad)
    assert_same(job.state(), expected)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_heads_that_take_turns_under_one_optimizer_are_not_called_dead():
    heads, x = nn.LayerList([nn.Linear(4, 1), nn.Linear(4, 1)]), batches(1)[0]
    optimizer = paddle.optimizer.SGD(parameters=heads.parameters())

    def step(number):
        heads[number % 2](x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    watcher = gradviz.watch(step, every=2)
    for number in range(1, 21):
        watcher(number)
    assert len(watcher.history["1"][0]) == 10


def test_running_statistics_that_turn_nan_under_a_finite_loss_are_put_back():
    job, data = Job(), batches(4)

    def step(x, unlabelled):
        with paddle.no_grad():
            job.model(unlabelled)
        job.step(x)

    watcher = gradviz.watch(step)
    for batch in data[:3]:
        watcher(batch, batch)
    before = job.state()
    with pytest.raises(gradviz.BadStep, match=r"At step 3, .* from before step 3\."):
        watcher(data[3], data[3] * float("nan"))
    assert_same(job.state(), before)
