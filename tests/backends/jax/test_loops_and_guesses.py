"""Which loop trains and which arrays are the parameters, whatever the code calls them. The oracle is plain JAX."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.witness import Witness

import gradviz

X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 3)), jnp.float32)
PARAMS = {"a": jnp.array([0.6, 1.7, -0.8]), "b": jnp.array([0.3, -0.2, 0.9])}


def error(p, x=X):
    return jnp.sum(jnp.sin(x * p["a"]) * p["b"])


def descend(p):
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, p, jax.grad(error)(p))


def in_python(lower, upper, body, carry):
    for number in range(lower, upper):
        carry = body(number, carry)
    return carry


@pytest.fixture
def define(tmp_path):
    """Run source that can use this file's names, and give its function `name`."""

    def run(source, name, **names):
        path = tmp_path / "program.py"
        path.write_text(source)
        shared = {"jax": jax, "jnp": jnp, "error": error, "descend": descend}
        return runpy.run_path(str(path), shared | names)[name]

    return run


def assert_norms(parameters, gradients):
    plain = {name: np.linalg.norm(each) for name, each in gradients.items()}
    assert {name: parameters[name].norm for name in gradients} == pytest.approx(plain, rel=1e-4)


META_LOSS = """
def {name}(p, loop, count):
    return error(loop(0, count, lambda _, p: descend(p), p))
"""


@pytest.mark.parametrize(
    ("name", "loop", "count"),
    [("meta_loss", in_python, 5), ("maml", in_python, 5), ("train", jax.lax.fori_loop, 5), ("f", in_python, 8)],
)
def test_a_loop_inside_a_loss_runs_whole(define, name, loop, count):
    function = define(META_LOSS.format(name=name), name)
    value, gradients = jax.value_and_grad(function)(PARAMS, loop, count)
    report = gradviz.check(function, PARAMS, loop, count)
    assert report.ok, str(report)
    assert not report.unchecked
    [only] = report.passes
    assert only.loss == pytest.approx(float(value), rel=1e-4)
    assert_norms(report.parameters, gradients)


@pytest.mark.parametrize("name", ["meta_loss", "train"])
def test_a_long_loop_before_a_loss_is_reported_for_its_steps_alone(define, name):
    report = gradviz.check(define(META_LOSS.format(name=name), name), PARAMS, in_python, 10**6)
    assert len(report.passes) == 2
    assert "after 2 iterations" in report.unchecked[0]
    assert "`jax.grad` of the loss" in report.unchecked[1]
    assert_norms(report.passes[1].parameters, jax.grad(error)(descend(PARAMS)))


def test_ten_updates_in_a_row_are_training_and_a_few_for_each_task_are_a_loss():
    def train(p):
        adam = optax.adam(0.01)  # whose derivative is NaN where a gradient is zero
        moments = adam.init(p)
        for _ in range(10):
            updates, moments = adam.update(jax.grad(error)(p, X.at[:, 0].set(0)), moments)
            p = optax.apply_updates(p, updates)
        return error(p)

    def meta_loss(p):
        return sum(error(in_python(0, 3, lambda _, p: descend(p), p), x) for x in X)

    report = gradviz.check(train, PARAMS)
    assert report.ok and len(report.passes) == 2, str(report)
    assert_norms(gradviz.check(meta_loss, PARAMS).parameters, jax.grad(meta_loss)(PARAMS))


def test_per_example_gradients_may_treat_the_parameters_as_unmapped():
    def with_penalty(p):
        gradient = jax.grad(lambda p, x: (error(p, x), jnp.sum(p["a"] ** 2)), has_aux=True)
        gradients, penalty = jax.vmap(gradient, (None, 0), (0, None))(p, X)
        assert float(penalty) == pytest.approx(float(np.sum(np.square(PARAMS["a"]))))
        return gradients

    def with_branch(p):
        return jax.vmap(jax.grad(lambda p, x: error(p, x) if p["a"][0] > 0 else 0.0), (None, 0))(p, X)

    assert gradviz.check(with_penalty, PARAMS).ok
    with_branch(PARAMS)
    with pytest.raises(ValueError, match="check the loss function itself"):
        gradviz.check(with_branch, PARAMS)


def test_a_term_made_of_a_zero_hessian_is_blamed_on_the_relu():
    def net(p, x):
        return jnp.sum(jax.nn.relu(x * p["a"]) * p["b"])

    def residual(p):
        return jnp.sum((jax.hessian(net, 1)(p, X[0]) - 1) ** 2)

    assert not any(map(np.any, jax.grad(residual)(PARAMS).values()))
    finding = gradviz.check(lambda p: residual(p) + net(p, X[1]), PARAMS).findings[0]
    assert finding.kind == "non_differentiable" and "jax.nn.relu" in finding.source.code


def test_a_short_loop_that_ends_in_no_loss_is_reported_for_its_steps_alone():
    report = gradviz.check(lambda p: in_python(0, 6, lambda _, p: descend(p), p), PARAMS, steps=3)
    assert len(report.passes) == 3
    assert "after 3 iterations" in report.unchecked[0]
    stopped = report.rerun(stop=[node.id for node in report.nodes.values() if node.op == "sin"])
    assert [each.parameters["a"].state for each in stopped.passes] == ["none"] * 3


TRAINING = """
def {name}(p):
    for _ in range(50):
        seen.append(None)
        p = descend(p)
        {inside}
    {after}
"""


@pytest.mark.parametrize("name", ["loss", "train"])
@pytest.mark.parametrize(("inside", "after"), [("", ""), ("", "return p, 0"), ("float(error(p))", "return error(p)")])
def test_a_loop_that_cannot_be_in_a_loss_runs_no_further_than_its_steps(define, name, inside, after):
    seen = Witness()
    gradviz.check(define(TRAINING.format(name=name, inside=inside, after=after), name, seen=seen), PARAMS)
    assert len(seen) == 2


ATTACK = """
def step({name}, loop, rounds):
    attacked = loop(0, rounds, lambda _, x: x + 0.1 * jax.grad(error, 1)({name}, x), X)
    gradients = jax.grad(error)({name}, attacked)
    {end}
"""


@pytest.mark.parametrize(
    ("name", "loop", "end"),
    [
        ("params", jax.lax.fori_loop, "return jax.tree.map(jnp.subtract, params, gradients)"),
        ("net", in_python, "return jax.tree.map(jnp.subtract, net, gradients)"),
        ("net", in_python, "[].append(jax.tree.map(jnp.subtract, net, gradients))"),
    ],
)
def test_an_attack_on_the_input_is_not_the_training_loop(define, name, loop, end):
    gradients = define(ATTACK.format(name=name, end="return gradients"), "step", X=X)(PARAMS, loop, 4)
    step = define(ATTACK.format(name=name, end=end), "step", X=X)
    report = gradviz.check(step, PARAMS, loop, 4)
    assert report.ok, str(report)
    assert not report.unchecked
    assert_norms(report.parameters, gradients)
    assert "was stopped" in gradviz.check(step, PARAMS, loop, 1000).unchecked[0]


@pytest.mark.parametrize("name", ["x", "state"])
def test_a_first_argument_that_is_data_leaves_the_loop_at_its_steps(define, name):
    source = (
        f"def run({name}, w):\n    for _ in range(50):\n        w -= jax.grad(lambda w: jnp.sin({name} * w).sum())(w)"
    )
    assert len(gradviz.check(define(source, "run"), X, PARAMS["a"]).passes) == 2


def test_a_derivative_by_the_data_does_not_make_the_data_the_weights():
    def train(x):
        p = PARAMS
        for _ in range(50):
            p = jax.tree.map(jnp.subtract, p, jax.grad(lambda p: jax.grad(error, 1)(p, x).sum())(p))

    assert "after 2 iterations" in gradviz.check(train, X).unchecked[0]


@pytest.mark.parametrize("name", ["params", "coeffs", "adopted_params"])
@pytest.mark.parametrize("data", ["X", "batch[0]"])
def test_a_global_pytree_is_found_beside_the_data(define, name, data):
    source = f"def f():\n    return jnp.sum(jnp.sin({data} * {name}['a']) * {name}['b'])"
    function = define(source, "f", X=X, batch=(X, X[:, 0]), **{name: PARAMS})
    report = gradviz.check(function)
    assert list(report.parameters) == ["a", "b"]
    assert_norms(report.parameters, jax.grad(error)(PARAMS))


@pytest.mark.parametrize("name", ["params", "coeffs"])
def test_between_bare_global_arrays_wrt_is_asked_for(define, name):
    function = define(f"def f():\n    return jnp.sum(X * {name})", "f", X=X, **{name: PARAMS["a"]})
    with pytest.raises(ValueError, match=f"`X`.*`{name}`.*`wrt`"):
        gradviz.check(function)
    assert_norms(gradviz.check(function, wrt=PARAMS["a"]).parameters, {name: X.sum(0)})


@pytest.mark.parametrize("forgets_b", [False, True])
def test_seeds_under_vmap_may_share_a_starting_value(forgets_b):
    optimizer = optax.sgd(0.1)

    def train(a):
        def step(p, _):
            return optax.apply_updates(p, optimizer.update(jax.grad(error)(p), optimizer.init(p))[0]), None

        def forgetful(p, _):
            return {"a": p["a"] - 0.1 * jax.grad(error)(p)["a"], "b": p["b"]}, None

        return jax.lax.scan(forgetful if forgets_b else step, {"a": a, "b": PARAMS["b"]}, length=100)[0]

    assert bool(jnp.all(jax.vmap(train)(X)["b"] == PARAMS["b"])) == forgets_b
    report = gradviz.check(lambda: jax.vmap(train)(X))
    alarms = [(each.kind, each.parameters) for each in report.findings if each.severity != "info"]
    assert alarms == [("not_optimized", ("b",))] * forgets_b
    assert len(report.passes) == 2


def subtract_in_place(reference, gradient):
    reference[...] -= 0.1 * gradient()


def add_update(reference, gradient):
    jax.ref.addupdate(reference, ..., -0.1 * gradient())


@pytest.mark.parametrize("update", [subtract_in_place, add_update])
def test_a_loop_that_updates_a_reference_stops_after_its_steps(update):
    gradient_at = jax.grad(lambda a: error({**PARAMS, "a": a}))
    reference = jax.new_ref(PARAMS["a"])

    def train(count):
        for _ in range(count):
            update(reference, lambda: gradient_at(reference[...]))

    report = gradviz.check(lambda: train(600))
    assert report.ok, str(report)
    assert len(report.passes) == 2
    np.testing.assert_array_equal(reference[...], PARAMS["a"])
    train(1)
    assert_norms(report.passes[1].parameters, {"a": gradient_at(reference[...])})
