"""`--watch` on the user's own loop, in every framework. The oracle is the same script without a watcher."""

import textwrap
from typing import NamedTuple

import numpy as np
import pytest
from support.watched import run_plain, run_watched

POISONED = 13


class Training(NamedTuple):
    set_up: str
    body: str  # trains on `x`
    state: str  # an expression for a list of the weights and the optimizer's state


DATA = """\
import numpy as np
data = np.random.default_rng(0).uniform(0.5, 2, (20, 4, 4)).astype("float32")
data[{poisoned}, 2, 1] = -1
first = np.linspace(-1, 1, 4, dtype="float32").reshape(4, 1)
"""
TRAININGS = {
    "torch": Training(
        """\
import torch
w = torch.nn.Parameter(torch.tensor(first))
optimizer = torch.optim.Adam([w], 0.1)
""",
        """\
optimizer.zero_grad()
features = torch.log(torch.tensor(x))  # culprit
loss = (features @ w - 1).square().mean()
loss.backward()
optimizer.step()
""",
        "[w.detach(), *optimizer.state[w].values()]",
    ),
    "paddle": Training(
        """\
import paddle
w = paddle.create_parameter([4, 1], "float32", default_initializer=paddle.nn.initializer.Assign(first))
optimizer = paddle.optimizer.Adam(0.1, parameters=[w])
""",
        """\
features = paddle.log(paddle.to_tensor(x))  # culprit
loss = (features @ w - 1).square().mean()
loss.backward()
optimizer.step()
optimizer.clear_grad()
""",
        "[w, *optimizer.state_dict().values()]",
    ),
    "tensorflow": Training(
        """\
import keras, tensorflow as tf
w = tf.Variable(first, name="w")
optimizer = keras.optimizers.Adam(0.1)
@tf.function
def step(x):
    with tf.GradientTape() as tape:
        features = tf.math.log(x)  # culprit
        loss = tf.reduce_mean(tf.square(features @ w - 1))
    optimizer.apply_gradients([(tape.gradient(loss, w), w)])
""",
        "step(tf.constant(x))\n",
        "[w, *optimizer.variables]",
    ),
    "jax": Training(
        """\
import jax, jax.numpy as jnp
params, velocity = {"w": jnp.asarray(first)}, jnp.zeros((4, 1))
def loss_of(params, x):
    features = jnp.log(x)  # culprit
    return jnp.mean((features @ params["w"] - 1) ** 2)
@jax.jit
def step(params, velocity, x):
    velocity = 0.9 * velocity + jax.grad(loss_of)(params, x)["w"]
    return {"w": params["w"] - 0.1 * velocity}, velocity
""",
        "params, velocity = step(params, velocity, x)\n",
        "[params['w'], velocity]",
    ),
}
# In each, `stop` is the number of steps to make.
LOOPS = {
    "for": "for x in data[:stop]:\n{body}",
    "epochs": "for start in range(0, stop, 5):\n  for x in data[start : min(start + 5, stop)]:\n{body}  data.sum()\n",
    "fetching": "batches = (x for x in data)\nfor _ in range(stop):\n    x = next(batches)\n{body}",
}


@pytest.fixture
def training(dialect, framework):
    if framework not in TRAININGS:
        pytest.skip(dialect.WHY_NO_WATCH)
    return TRAININGS[framework]


def script(training, loop, is_in_function, poisoned=POISONED, stop=20):
    code = training.set_up + LOOPS[loop].format(body=textwrap.indent(training.body, "    "))
    if is_in_function:
        code = f"def train():\n{textwrap.indent(code, '    ')}    return locals()\nglobals().update(train())\n"
    return DATA.format(poisoned=poisoned) + f"stop = {stop}\n" + code


def assert_same_state(training, ours, theirs):
    for mine, plain in zip(*(eval(training.state, dict(names)) for names in (ours, theirs)), strict=True):
        np.testing.assert_array_equal(np.asarray(mine), np.asarray(plain))


@pytest.mark.parametrize(
    ("loop", "is_in_function"), [("for", False), ("for", True), ("epochs", True), ("fetching", False)]
)
def test_a_late_bad_batch_is_named_and_nothing_is_lost(training, loop, is_in_function):
    watched = run_watched(script(training, loop, is_in_function))
    report = watched.bad_step.report
    assert (watched.bad_step.step, report.findings[0].kind) == (POISONED, "nonfinite_forward")
    assert report.nodes[report.findings[0].node].op.lower() == "log" and watched.culprit.endswith("# culprit")
    assert "row 2 is bad" in report.findings[0].message
    assert bool(watched.bad_step.variables) == is_in_function
    plain = run_plain(script(training, loop, is_in_function, stop=POISONED))
    assert_same_state(training, watched.bad_step.variables or watched.names, plain)


@pytest.mark.parametrize("is_in_function", [False, True])
def test_a_healthy_run_ends_as_an_unwatched_one(training, is_in_function):
    source = script(training, "epochs", is_in_function, poisoned=19, stop=18)
    watched = run_watched(source)
    assert watched.steps == 18
    assert_same_state(training, watched.names, run_plain(source))


def test_a_bad_first_step_is_replayed_from_the_start_of_the_script(training):
    watched = run_watched(script(training, "for", False, poisoned=0))
    assert watched.bad_step.step == 0 and watched.culprit.endswith("# culprit")
    assert np.isfinite(np.asarray(eval(training.state, watched.names)[0])).all()


def test_a_finally_in_the_loop_and_one_around_it_see_sound_weights(training):
    save = f"saved.append(np.asarray({training.state}[0]).copy())"
    body = textwrap.indent(training.body, " " * 6)
    loop = f"saved = []\ntry:\n  for x in data:\n    try:\n{body}    finally:\n      {save}\nfinally:\n  {save}\n"
    watched = run_watched(DATA.format(poisoned=POISONED) + training.set_up + loop)
    *_, before, inside, around = watched.names["saved"]
    assert (watched.bad_step.step, len(watched.names["saved"])) == (POISONED, POISONED + 2)
    np.testing.assert_array_equal([inside, around], [before, before])


def test_a_loop_is_watched_after_one_in_another_framework(training, framework):
    other = pytest.importorskip("torch" if framework != "torch" else "tensorflow").__name__
    before = script(TRAININGS[other], "for", True, poisoned=19, stop=5)
    watched = run_watched(before + script(training, "for", False))
    assert watched.bad_step.step == 5 + POISONED and watched.culprit.endswith("# culprit")
    assert_same_state(training, watched.names, run_plain(script(training, "for", False, stop=POISONED)))


def test_a_librarys_loop_that_gradviz_does_not_know(framework):
    if framework != "paddle":
        pytest.skip("the trainers of the other frameworks have adapters")
    source = """\
import paddle
class Logarithm(paddle.nn.Layer):
    def forward(self, x):
        return paddle.log(x)  # culprit
paddle.seed(0)
network = paddle.nn.Sequential(Logarithm(), paddle.nn.Linear(4, 4))
model = paddle.Model(network)
model.prepare(paddle.optimizer.Adam(0.1, parameters=network.parameters()), paddle.nn.MSELoss())
rows = data[:{stop}].reshape(-1, 4)
model.fit(paddle.io.TensorDataset([paddle.to_tensor(rows)] * 2), batch_size=4, shuffle=False, verbose=0)
"""
    watched = run_watched(DATA.format(poisoned=POISONED) + source.format(stop=20))
    assert watched.bad_step.step == POISONED and watched.culprit.endswith("# culprit")
    plain = run_plain(DATA.format(poisoned=POISONED) + source.format(stop=POISONED))
    assert_same_state(Training("", "", "network.parameters()"), watched.names, plain)
