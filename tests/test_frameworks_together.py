"""With all five frameworks imported, each one's code goes to its own backend."""

import jax
import jax.numpy as jnp
import paddle
import pytensor
import pytensor.tensor as pt
import pytest
import tensorflow as tf
import torch

import gradviz


def tensorflow_step():
    w = tf.Variable(2.0)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.math.log(w * x)
        w.assign_sub(0.01 * tape.gradient(loss, w))

    return step, tf.constant, w


def torch_step():
    w = torch.nn.Parameter(torch.tensor(2.0))
    optimizer = torch.optim.SGD([w], 0.01)

    def step(x):
        optimizer.zero_grad()
        torch.log(w * x).backward()
        optimizer.step()

    return step, torch.tensor, w


def paddle_step():
    w = paddle.create_parameter([], "float32", default_initializer=paddle.nn.initializer.Constant(2.0))
    optimizer = paddle.optimizer.SGD(0.01, [w])

    def step(x):
        optimizer.clear_grad()
        paddle.log(w * x).backward()
        optimizer.step()

    return step, paddle.to_tensor, w


@pytest.mark.parametrize(
    ("build", "framework"), [(tensorflow_step, "TensorFlow"), (torch_step, "PyTorch"), (paddle_step, "Paddle")]
)
def test_a_step_is_checked_and_watched_by_its_own_backend(build, framework):
    step, tensor, w = build()
    report = gradviz.check(step, tensor(1.0), wrt={"mine": w})
    assert framework in str(report) and report.parameters["mine"].norm == pytest.approx(0.5)
    watcher = gradviz.watch(step, wrt={"mine": w}, every=1)
    watcher(tensor(1.0))
    with pytest.raises(gradviz.BadStep) as caught:
        watcher(tensor(-1.0))
    assert framework in str(caught.value.report) and "log(w * x)" in caught.value.report.findings[0].source.code
    assert watcher.history["mine"][1][0] == pytest.approx(0.5)


def test_jax_is_checked_and_watched_by_its_own_backend():
    step = jax.jit(jax.grad(lambda params, x: jnp.log(params["w"] * x)))
    params = {"w": jnp.array(2.0)}
    assert gradviz.check(step, params, 1.0).parameters["w"].norm == pytest.approx(0.5)
    watcher = gradviz.watch(step)
    assert watcher(params, 1.0)["w"] == 0.5
    with pytest.raises(gradviz.BadStep, match="JAX"):
        watcher(params, -1.0)


def test_pytensor_is_checked_by_its_own_backend():
    w = pytensor.shared(2.0)
    report = gradviz.check(lambda: pt.log(w), wrt={"mine": w})
    assert "PyTensor" in str(report) and report.parameters["mine"].norm == pytest.approx(0.5)


def test_a_batch_that_another_framework_prepares_does_not_mislead():
    w = torch.nn.Parameter(torch.ones(3))

    def loss():
        batch = tf.range(3.0)
        for _ in range(20):
            batch = tf.sin(batch) + 1
        return (w * torch.tensor(batch.numpy())).sum()

    report = gradviz.check(loss)
    assert report.ok and list(report.parameters) == ["w"], str(report)
