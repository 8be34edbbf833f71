"""`watch` on JAX. The oracle is the same loop without a watcher."""

import inspect
import warnings
from functools import partial
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from contract.jax_dialect import flax_nnx
from flax.training.dynamic_scale import DynamicScale
from support.witness import Witness

import gradviz
from gradviz.backends.jax.watching import make_guard
from gradviz.record.readings import Reading, StepCall

ADAM = optax.adam(0.01)
SLOW = pytest.mark.slow


def draw(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def start():
    return {"hidden": {"w": draw(0, 3, 4), "b": draw(1, 4)}, "out": {"w": draw(2, 4)}}


def batches(count, poisoned=()):
    """Positive rows; a poisoned one holds a negative number."""
    clean = (1 + draw(number, 4, 3) ** 2 for number in range(count))
    return [x.at[2, 1].set(-1.0) if number in poisoned else x for number, x in enumerate(clean)]


def loss(params, x):
    features = jnp.log(x)
    return jnp.mean((jnp.tanh(features @ params["hidden"]["w"] + params["hidden"]["b"]) @ params["out"]["w"] - 1) ** 2)


def adam_step(state, x, optimizer=ADAM, gradient=jax.grad(loss)):  # noqa: B008
    params, moments = state
    updates, moments = optimizer.update(gradient(params, x), moments)
    return optax.apply_updates(params, updates), moments


def accumulated(params, x):
    def add(total, half):
        return jax.tree.map(jnp.add, total, jax.grad(loss)(params, half)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), x.reshape(2, 2, 3))[0]


def per_example(params, x):
    return jax.tree.map(lambda each: each.mean(0), jax.vmap(jax.grad(loss), (None, 0))(params, x))


def on_devices(state, x):
    def step(state, x):
        return adam_step(state, x, gradient=lambda *args: jax.lax.pmean(jax.grad(loss)(*args), "devices"))

    on_devices.step = getattr(on_devices, "step", None) or jax.pmap(step, "devices", in_axes=(None, 0), out_axes=None)
    return on_devices.step(state, x[None])


STEPS = {
    "jit": jax.jit(adam_step),
    "donating": jax.jit(adam_step, donate_argnums=(0, 1)),
    "eager": adam_step,
    "jitted gradient": partial(adam_step, gradient=jax.jit(jax.grad(loss))),
    "jitted loss in jit": jax.jit(partial(adam_step, gradient=jax.grad(jax.jit(loss)))),
    "scan": jax.jit(partial(adam_step, gradient=accumulated)),
    "vmap": jax.jit(partial(adam_step, gradient=per_example)),
    "pmap": on_devices,
    "equinox": eqx.filter_jit(adam_step, donate="all"),
}
QUICK = ("donating", "scan")  # tests/contract has a plain jitted step


def trained(step, data, optimizer=ADAM):
    state = (start(), optimizer.init(start()))
    for x in data:
        state = step(state, x)
    return state


def assert_same(ours, theirs):
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(one, other)


def assert_born_at(bad_step, op, function, code):
    finding = bad_step.report.findings[0]
    lines, first = inspect.getsourcelines(function)
    line = first + next(number for number, text in enumerate(lines) if code in text)
    found = (bad_step.report.nodes[finding.node].op, finding.source.file, finding.source.line)
    assert found == (op, __file__, line), str(bad_step)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=SLOW) for name in STEPS])
def test_a_poisoned_batch_at_a_late_step(name):
    watcher, data = gradviz.watch(STEPS[name], every=10), batches(40, poisoned=[33])
    state = (start(), ADAM.init(start()))
    with pytest.raises(gradviz.BadStep) as caught:
        for x in data:
            state = watcher(state, x)
    assert caught.value.step == 33
    assert_born_at(caught.value, "log", loss, "jnp.log")
    assert_same(state, trained(STEPS[name], batches(33)))
    assert list(watcher.history) == ["hidden", "out"] and watcher.history["out"][0] == [0, 10, 20, 30, 33]
    assert_same(watcher(state, data[34]), trained(STEPS[name], [*batches(33), batches(35)[34]]))


def test_a_healthy_run_is_the_same_compiled_once_and_sampled():
    traces, calls = [], []

    @jax.jit
    def step(state, x):
        traces.append(x)
        jax.debug.callback(calls.append, x)
        return adam_step(state, x)

    plain = trained(step, batches(12))
    watcher = gradviz.watch(step, every=5)
    jax.tree.map(np.testing.assert_array_equal, trained(watcher, batches(12)), plain)
    trained(step, batches(2))
    assert (len(traces), len(calls)) == (4, 26)  # the function, its copy, and two to get at its loss
    gradients = [jax.grad(loss)(trained(step, batches(at))[0], batches(at + 1)[at]) for at in (0, 5, 10)]
    assert watcher.history == {
        layer: ([0, 5, 10], pytest.approx([float(optax.tree.norm(each[layer])) for each in gradients], rel=1e-4))
        for layer in ("hidden", "out")
    }


def test_the_options_of_jit_hold_and_it_donates_again_afterwards():
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("all",)), jax.P())

    @partial(jax.jit, static_argnames="power", out_shardings=(sharding, None), donate_argnums=0)
    def step(w, *, power):
        return w - 0.1 * jax.grad(lambda w: sum(jnp.sum(w) for _ in range(power)))(w), power

    w = jnp.ones(3)
    new, power = gradviz.watch(step)(w, power=2)
    assert new.sharding == sharding and power == 2 and np.allclose(new, 0.8) and not w.is_deleted()
    step(new, power=2)
    assert new.is_deleted()


def test_a_huge_gradient_is_finite():
    watcher = gradviz.watch(jax.jit(jax.grad(lambda w: jnp.sum(w * 1e36))))
    assert np.isfinite(watcher(jnp.zeros(1000))).all()


@pytest.mark.parametrize(("donated", "bad"), [((), 0), pytest.param((0, 1), 6, marks=SLOW)])
def test_an_nnx_model_is_as_before_the_bad_step(donated, bad):
    nnx = flax_nnx()

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.first, self.last = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

        def __call__(self, x):
            return self.last(self.dropout(self.norm(self.first(jnp.log(x)))))

    @nnx.jit(donate_argnums=donated)
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(x) - x[:, :1]) ** 2))(model))

    def run(step, data, model):
        optimizer = nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)
        try:
            for x in data:
                step(model, optimizer, x)
        except gradviz.BadStep as error:
            caught.append(error)
        return nnx.state((model, optimizer), nnx.Not(nnx.RngKey))

    caught, model = [], Network(nnx.Rngs(0))
    watched = run(gradviz.watch(step, wrt=model), batches(9, poisoned=[bad]), model)
    assert_same(watched, run(step, batches(bad), Network(nnx.Rngs(0))))
    assert caught[0].step == bad and "first/kernel" in caught[0].report.parameters
    assert_born_at(caught[0], "log", Network.__call__, "jnp.log")


@pytest.mark.parametrize("bad", [0, 4])
def test_what_the_step_rebinds_is_put_back_and_the_replay_draws_the_same(bad):
    key, run = jax.random.key(0), SimpleNamespace(state=(start(), ADAM.init(start())), calls=0)
    draws = Witness()

    def step(x):
        nonlocal key
        key, own = jax.random.split(key)
        draws.append(float(jax.random.uniform(own)) + np.random.rand())
        run.state = STEPS["jit"](run.state, x)

    watcher = gradviz.watch(step)
    with pytest.raises(gradviz.BadStep):
        for x in batches(6, poisoned=[bad]):
            before = key
            watcher(x)
    assert key is before and len(draws) == bad + 2 and draws[-1] == draws[-2]
    assert_same(run.state, trained(STEPS["jit"], batches(bad)))


def test_weights_that_the_step_edits_deep_in_a_container_are_not_reached():
    params = start()

    def step(x):
        params["out"]["w"] -= 0.1 * jax.grad(loss)(params, x)["out"]["w"]

    watcher = gradviz.watch(step)
    with pytest.raises(gradviz.BadStep):
        for x in batches(3, poisoned=[2]):
            before = params["out"]["w"]
            watcher(x)
    assert params["out"]["w"] is before


def test_a_reference_is_put_back():
    @jax.jit
    def step(w, x):
        w[...] -= 0.1 * jax.grad(lambda w: jnp.sum(w * jnp.log(x)))(w[...])

    watcher, w = gradviz.watch(step), jax.new_ref(jnp.ones(3))
    with pytest.raises(gradviz.BadStep):
        for x in batches(3, poisoned=[2]):
            before = np.array(w[...])
            watcher(w, x)
    np.testing.assert_array_equal(w[...], before)


def test_wrt_names_the_parameters_though_its_arrays_are_long_replaced():
    watcher = gradviz.watch(STEPS["jit"], wrt={"net": {"hidden": start()["hidden"]}})
    with pytest.raises(gradviz.BadStep) as caught:
        trained(watcher, batches(3, poisoned=[2]))
    assert list(watcher.history) == ["net/hidden"]
    assert set(caught.value.report.parameters) == {"net/hidden/w", "net/hidden/b"}


def test_two_networks_with_the_same_paths_are_told_apart():
    @jax.jit
    def step(student, teacher, x):
        return jax.grad(loss)(student, x), jax.grad(loss)(teacher, x)

    watcher = gradviz.watch(step)
    watcher(start(), start(), batches(1)[0])
    assert set(watcher.history) == {"student/hidden", "student/out", "teacher/hidden", "teacher/out"}


def player(seed, inputs, outputs):
    """Both players have the same paths, and the same shapes in the middle."""
    shapes = {"first": (inputs, 4), "middle": (4, 4), "last": (4, outputs)}
    return {name: {"w": draw(seed + number, *shape)} for number, (name, shape) in enumerate(shapes.items())}


def play(params, x):
    return jnp.tanh(jnp.tanh(x @ params["first"]["w"]) @ params["middle"]["w"]) @ params["last"]["w"]


MAKER, CRITIC, NOISE = player(0, 2, 3), player(3, 3, 1), draw(6, 5, 2)


@jax.jit
def of_critic(maker, critic, noise):
    return jax.grad(lambda critic: jnp.mean(play(critic, play(maker, noise)) ** 2))(critic)


@jax.jit
def of_maker(maker, critic, noise):
    return jax.grad(lambda maker: -jnp.mean(play(critic, play(maker, noise))))(maker)


def by_turns(turn, noise=NOISE):
    return (of_maker if turn % 2 else of_critic)(MAKER, CRITIC, noise)


def series(prefix, turns):
    gradients = by_turns(turns[0]).items()
    norms = {layer: float(jnp.linalg.norm(each["w"])) for layer, each in gradients}
    return {prefix + layer: (turns, pytest.approx([norm] * len(turns), rel=1e-4)) for layer, norm in norms.items()}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("names_both", [False, True])
def test_wrt_follows_its_network_when_two_take_turns(names_both):
    wrt = jax.tree.map(jnp.copy, {"d": CRITIC, "g": MAKER} if names_both else {"g": MAKER})
    watcher = gradviz.watch(by_turns, wrt=wrt, every=1)
    for turn in range(12):
        watcher(turn)
    assert watcher.history == series("g/", [*range(1, 12, 2)]) | (
        series("d/", [*range(0, 12, 2)]) if names_both else {}
    )
    with pytest.raises(gradviz.BadStep) as caught:
        watcher(1, NOISE * np.nan)
    report = caught.value.report
    assert {name: each.shape for name, each in report.parameters.items()} == {
        f"g/{layer}/w": each["w"].shape for layer, each in MAKER.items()
    }
    assert [finding.kind for finding in report.findings] == ["nonfinite_forward"]


def test_a_bad_gradient_of_a_network_outside_wrt_is_still_found():
    def of_root(critic):
        return jax.grad(lambda critic: jnp.sqrt(0 * critic["last"]["w"].sum()))(critic)

    assert np.isnan(of_root(CRITIC)["last"]["w"]).all()
    with pytest.raises(gradviz.BadStep) as caught:
        gradviz.watch(of_root, wrt={"g": MAKER})(CRITIC)
    assert_born_at(caught.value, "sqrt", of_root, "jnp.sqrt")


def test_networks_that_take_turns_have_a_series_each():
    watcher = gradviz.watch(by_turns, every=3)
    for turn in range(10):
        watcher(turn)
    assert watcher.history == series("", [0]) | series("maker/", [3, 9]) | series("critic/", [6])


def test_a_head_that_one_of_two_losses_trains_is_not_idle():
    def first_task(params):
        return jnp.sin(params["shared"] * params["first"])

    def second_task(params):
        return jnp.sin(params["shared"] * params["second"])

    def step(params):
        return jax.tree.map(
            lambda w, *each: w - 0.01 * sum(each), params, jax.grad(first_task)(params), jax.grad(second_task)(params)
        )

    assert warnings_of(jax.jit(step), {"shared": 1.0, "first": 1.0, "second": 1.0}, 12) == []


@pytest.mark.parametrize(("patience", "stop"), [(2, 7), (100, 14)])
def test_updates_that_the_optimizer_skips_are_normal_until_they_persist(patience, stop):
    optimizer = optax.apply_if_finite(ADAM, patience)
    step, data = jax.jit(partial(adam_step, optimizer=optimizer)), batches(20, poisoned=[0, 2, 3, *range(5, 20)])
    watcher, state = gradviz.watch(step), trained(step, [], optimizer)
    with pytest.raises(gradviz.BadStep) as caught:
        for x in data:
            state = watcher(state, x)
    assert caught.value.step == stop
    assert_born_at(caught.value, "log", loss, "jnp.log")
    assert_same(state, trained(step, data[:stop], optimizer))


def test_a_dynamic_scale_may_settle_and_does_not_excuse_a_bad_loss():
    def half_loss(w, x):
        return jnp.mean((jnp.log(x).astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32) ** 2)

    @jax.jit
    def step(w, scale, x):
        scale, is_finite, _, gradient = scale.value_and_grad(half_loss)(w, x)
        return jnp.where(is_finite, w - 0.01 * gradient, w), scale, gradient

    watcher, w, scale, norms = gradviz.watch(step, every=1), draw(0, 3), DynamicScale(scale=2.0**20), []
    assert gradviz.check(step, w, scale, batches(1)[0]).ok
    with pytest.raises(gradviz.BadStep) as caught:
        for x in batches(20, poisoned=[15]):
            w, scale, gradient = watcher(w, scale, x)
            norms.append(np.linalg.norm(gradient))
    assert caught.value.step == 15 and not np.isfinite(norms[0])
    assert watcher.history["w"][1][:-1] == pytest.approx([norm for norm in norms if np.isfinite(norm)], rel=1e-3)


def test_a_backward_pass_that_raises():
    def halved(w):
        return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, w)

    with pytest.raises(gradviz.BadStep) as caught:
        gradviz.watch(jax.jit(jax.grad(halved)))(jnp.array(5.0))
    assert isinstance(caught.value.__cause__, ValueError)
    assert_born_at(caught.value, "while_loop", halved, "while_loop")


def warnings_of(step, w, count):
    watcher = gradviz.watch(step, every=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(count):
            w = watcher(w)
    return [str(warning.message) for warning in caught]


def test_a_parameter_with_only_zeros_is_warned_of_once():
    def step(p):
        return jax.tree.map(jnp.subtract, p, jax.grad(lambda p: jnp.sin(p["live"]) + jnp.round(p["dead"]))(p))

    [warning] = warnings_of(jax.jit(step), {"live": 1.0, "dead": 1.0}, 30)
    assert "`dead`" in warning and "`live`" not in warning


@pytest.mark.parametrize("inside", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"])
def test_a_matrix_that_drifts_toward_singular_is_warned_of_once(inside):
    @inside
    def shrink(w):
        return w[0, 0] ** 2 + 1e-20 * jnp.linalg.slogdet(w)[1]

    [warning] = warnings_of(jax.jit(lambda w: w - 0.25 * jax.grad(shrink)(w)), jnp.eye(2), 24)
    assert "drifts toward singular" in warning and "`slogdet` at test_watch.py" in warning


def test_misuse():
    with pytest.raises(RuntimeError, match=r"write watch\(jax.jit\(step\)\)"):
        jax.jit(gradviz.watch(jax.grad(jnp.sin)))(1.0)
    with pytest.raises(TypeError, match="pass the function that runs one training step"):
        gradviz.watch(eqx.nn.Linear(1, 1, key=jax.random.key(0)))
    nnx = flax_nnx()
    with pytest.raises(TypeError, match="pass the function that runs one training step"):
        gradviz.watch(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))


def on_one_device(step):
    averaged = partial(step, gradient=lambda *args: jax.lax.pmean(jax.grad(loss)(*args), "devices"))
    mapped = jax.pmap(averaged, "devices", in_axes=(None, 0), out_axes=None)
    return lambda state, x: mapped(state, x[None])


@pytest.mark.parametrize("form", [jax.jit, partial, pytest.param(on_one_device, marks=SLOW)])
def test_an_update_that_makes_the_nan_is_the_bad_step(form):
    """Without an epsilon Adam divides 0 by 0, for a weight whose feature is 0."""
    step = form(partial(adam_step, optimizer=optax.adam(0.01, eps=0)))
    state, x = (start(), ADAM.init(start())), batches(1)[0].at[:, 0].set(1)
    assert np.isnan(step(state, x)[0]["hidden"]["w"]).any()
    with pytest.raises(gradviz.BadStep, match="the update made a weight NaN") as caught:
        gradviz.watch(step)(state, x)
    finding = caught.value.report.findings[0]
    assert (caught.value.step, finding.kind) == (0, "nonfinite_forward") and "The update writes it" in finding.message


def readings_of(step, state, count, every=2):
    """Run the step under a guard alone. Gives each step's reading, and the state before and after it."""
    guard, found = make_guard(None, dict), []
    for number, x in enumerate(batches(count)):
        reading = Reading(number % every == 0)
        with guard.around(StepCall(step, (state, x)), reading):
            new = step(state, x)
        found.append((reading, state, state := new[0] if len(new) == 3 else new))
    return found


@pytest.mark.parametrize("name", ["jit", "eager", "jitted gradient", "scan"])
def test_a_sampled_step_tells_how_far_each_weight_moved(name):
    reading, (old, _), (new, _) = readings_of(STEPS[name], (start(), ADAM.init(start())), 3)[2]
    pairs = {f"{a}/{b}": (old[a][b], new[a][b]) for a in old for b in old[a]}
    expected = {
        path: np.linalg.norm(after - before) / np.linalg.norm(before) for path, (before, after) in pairs.items()
    }
    assert reading.changes == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("compiled", [jax.jit, pytest.param(lambda step: step, marks=SLOW)])
def test_the_loss_and_an_accumulation_are_read_at_every_step(compiled):
    optimizer = optax.MultiSteps(ADAM, 2)

    @compiled
    def step(state, x):
        value, gradients = jax.value_and_grad(loss)(state[0], x)
        return adam_step(state, x, optimizer, lambda *_: gradients), value, jnp.nan

    found = readings_of(step, (start(), optimizer.init(start())), 4, every=9)
    assert [reading.only_accumulates for reading, _, _ in found] == [True, False, True, False]
    expected = [float(loss(state[0], x)) for (_, state, _), x in zip(found, batches(4), strict=True)]
    assert [reading.loss for reading, _, _ in found] == pytest.approx(expected, rel=1e-5)
    assert not any(reading.bad_loss or reading.bad_weight for reading, _, _ in found)


def test_layers_are_known_by_their_class():
    def step(model, x):
        return eqx.filter_grad(lambda model: model(x[0]).sum())(model), None

    [(reading, _, _)] = readings_of(eqx.filter_jit(step), eqx.nn.MLP(3, 1, 2, 1, key=jax.random.key(0)), 1)
    assert reading.layer_types == {f"layers/{n}/{part}": "Linear" for n in "01" for part in ("weight", "bias")}


def test_a_new_watcher_compiles_nothing_and_a_fix_is_taken_up(caplog):
    feature = jnp.log

    @jax.jit
    def step(w, x):
        return w - 0.1 * jax.grad(lambda w: jnp.sum(w * feature(x)))(w)

    w, good, bad = jnp.ones(3), jnp.full(3, 2.0), -jnp.ones(3)
    gradviz.watch(step)(w, good)
    with pytest.raises(gradviz.BadStep):
        gradviz.watch(step)(w, bad)
    watcher = gradviz.watch(step)
    with jax.log_compiles():
        watcher(w, good)
    assert "Compiling" not in caplog.text
    with pytest.raises(gradviz.BadStep):
        watcher(w, bad)
    feature = jnp.square
    np.testing.assert_allclose(watcher(w, bad), 0.9)


@pytest.mark.parametrize("compiled", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_a_reference_that_is_no_argument_is_put_back_and_a_callback_runs_once(compiled):
    w, count, calls = jax.new_ref(jnp.ones(3)), jax.new_ref(jnp.zeros(())), Witness()

    @compiled
    def step(x):
        count[...] += 1
        jax.debug.callback(calls.append, x)
        w[...] -= 0.1 * jax.grad(lambda w: jnp.sum(w * jnp.log(x)))(w[...])

    watcher, data = gradviz.watch(step, every=1), batches(3, poisoned=[2])
    for x in data[:2]:
        watcher(x)
    assert len(calls) == 2
    with pytest.raises(gradviz.BadStep):
        watcher(data[2])
    assert count[...] == 2 and np.isfinite(w[...]).all()


def test_an_overflow_in_the_optimizers_state_is_a_bad_step_and_one_in_a_metric_is_not():
    @jax.jit
    def step(w, moments, total, x):
        value, gradient = jax.value_and_grad(lambda w: jnp.sum(w * x))(w)
        updates, moments = ADAM.update(gradient, moments)
        return (w + updates, moments, total + 1 / x), value

    watcher, w = gradviz.watch(step), jnp.ones(3)
    state, _ = watcher(w, ADAM.init(w), jnp.zeros(3), jnp.arange(3.0))
    assert np.isinf(state[2]).any()
    (w, moments, _), _ = step(*state, huge := jnp.full(3, 1e30))
    assert np.isfinite(w).all() and np.isinf(moments[0].nu).all()
    with pytest.raises(gradviz.BadStep, match="the optimizer's state NaN or Inf") as caught:
        watcher(*state, huge)
    assert caught.value.step == 1
