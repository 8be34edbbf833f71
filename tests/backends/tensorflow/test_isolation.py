"""A check keeps to itself: other threads, random streams, memory, and runs without an end."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from support.on_tensorflow import assert_norms, data, only_alarm, plain_gradients, small_model, weights
from support.witness import Witness

import gradviz


def test_another_threads_work_is_neither_recorded_nor_undone_nor_opened():
    mine, theirs, seen = weights(3), tf.Variable(1.0), Witness()

    @tf.function
    def is_traced():
        return tf.constant(not tf.executing_eagerly())

    def elsewhere():
        theirs.assign_add(plain_gradients(lambda: tf.cosh(theirs) * 0 + theirs * theirs, theirs))
        seen.extend([bool(is_traced()), np.array(tf.constant([1, 2])).tolist()])

    def loss():
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return tf.reduce_sum(mine)

    report = gradviz.check(loss)
    assert list(report.parameters) == ["mine"] and "Cosh" not in {node.op for node in report.nodes.values()}
    assert float(theirs) == 3.0 and seen == [True, [1, 2]]


def test_a_check_draws_the_numbers_that_a_plain_run_would():
    w = weights(50)

    def loss():
        noise = tf.random.normal([50]) + tf.random.truncated_normal([50]) + tf.random.uniform([50], seed=4)
        noise += tf.random.uniform([50], seed=4) + tf.cast(tf.random.uniform([50], 0, 9, tf.int32), tf.float32)
        return tf.reduce_sum(tf.nn.dropout(w * noise, 0.5))

    tf.random.set_seed(7)
    report = gradviz.check(loss)
    assert_norms(report.parameters, plain_gradients(loss, {"w": w}))


def test_a_compiled_functions_own_stream_is_not_drawn_from():
    def draws(interlude):
        tf.random.set_seed(3)
        w = tf.Variable(1.0)
        noisy = tf.function(lambda: w * tf.random.normal([]))
        first = float(noisy())
        interlude(noisy)
        return first, float(noisy())

    assert draws(gradviz.check) == draws(lambda noisy: None)


@pytest.mark.slow
def test_a_hundred_checks_do_not_grow_memory():
    model, x = small_model(), data(2000, 4)

    def footprint(count):
        for _ in range(count):
            gradviz.check(model, x)
        gc.collect()
        tensors = sum(type(each) is type(x) for each in gc.get_objects())
        return tensors, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (tensors_before, bytes_before), (tensors_after, bytes_after) = footprint(10), footprint(100)
    finally:
        tracemalloc.stop()
    assert tensors_after <= tensors_before and bytes_after - bytes_before < 100 * 2000


def test_an_endless_loop_is_cut_off_with_a_partial_report():
    w = weights(3)

    def endless():
        h = w
        while True:
            h = tf.sin(h)

    report = gradviz.check(endless, max_ops=500)
    assert not report.ok and report.exception is None and "max_ops=500" in report.unchecked[0]
    assert 490 < sum(bool(node.inputs) for node in report.nodes.values()) <= 500


@pytest.mark.parametrize("depth", [5_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_very_deep_chain(depth):
    w = tf.Variable(1.0)

    def loss():
        h = tf.stop_gradient(w)
        for _ in range(depth):
            h = -h
        return h

    report = gradviz.check(loss)
    released = report.rerun(release=[only_alarm(report, "stop_gradient").node])
    assert released.parameters["w"].norm == 1.0 and "blocked" in report.why("w")
