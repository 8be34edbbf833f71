"""A step that fetches its batch by itself is replayed on that batch, and the training goes on with the next one."""

import warnings

import numpy as np
import pytest
import torch
from support.small_training import POISONED, assert_stops, set_up
from support.watched import run_plain

import gradviz

# Each defines `fetch`.
FEEDS = {
    "data loader": "it = iter(torch.utils.data.DataLoader(data, None))\ndef fetch(): return next(it)",
    "generator": "it = (x for x in data)\ndef fetch(): return next(it)",
    "cycle": "it = itertools.cycle(data)\ndef fetch(): return next(it)",
    "islice": "it = zip(data, data)\ndef fetch(): return [x for x, _ in itertools.islice(it, 1)][0]",
    "in a dict": "its = {'train': iter(list(data))}\ndef fetch(): return next(its['train'])",
    "in a closure": "def make(it): return lambda: next(it)\nfetch = make(x for x in data)",
    "taken apart": "it = ({'x': x} for x in data)\ndef fetch(): return next(it).pop('x')",
    "begun anew": """
        parts = list(data.split(13))
        it = iter(parts.pop(0))
        def fetch():
            global it
            try: return next(it)
            except StopIteration:
                it = iter(parts.pop(0))
                return next(it)""",
    "a position": """
        class Loader:
            position = 0
            def next_batch(self):
                self.position += 1
                return data[self.position - 1]
        fetch = Loader().next_batch""",
    "NumPy generator": "rng = np.random.default_rng(0)\ndef fetch(): return data[rng.integers(20)]",
    "Python generator": "rng = random.Random(0)\ndef fetch(): return data[rng.randrange(20)]",
    "replay buffer": """
        import collections
        rng, it = random.Random(0), itertools.cycle(data[:20])
        buffer = collections.deque(itertools.islice(it, 300), maxlen=300)
        def fetch():
            buffer.append(next(it))
            return rng.choice(buffer)""",
}


def plain_batches(feed):
    """Give the batches of a plain run, and the number of the first bad one."""
    fetch = set_up(more=feed)["fetch"]
    batches = [fetch() for _ in range(100)]
    return batches, next(number for number, batch in enumerate(batches) if batch.min() == 0)


@pytest.mark.parametrize("feed", FEEDS.values(), ids=FEEDS)
def test_a_watched_function_that_fetches(feed):
    batches, bad = plain_batches(feed)
    names = run_plain("def train_step(): step(fetch())", set_up(more=feed))
    watcher = gradviz.watch(names["train_step"])
    with pytest.raises(gradviz.BadStep) as caught:
        for _ in range(100):
            watcher()
    report = caught.value.report
    assert caught.value.step == bad and "row 1 is bad" in report.findings[0].message
    assert not any("iterator" in sentence for sentence in report.unchecked)
    assert torch.equal(names["fetch"](), batches[bad + 1])

    by_hand = names["loss_of"](batches[bad].clamp_min(1e-7)).item()
    assert report.rerun(fix=report.findings[:1]).loss == pytest.approx(by_hand)
    assert torch.equal(names["fetch"](), batches[bad + 2])
    assert type(names.get("it")).__module__.partition(".")[0] != "gradviz"


@pytest.mark.parametrize("feed", ["data loader", "cycle", "NumPy generator", "begun anew"])
def test_a_loop_that_fetches(feed):
    watched = assert_stops("for _ in range(100): step(fetch())", plain_batches(FEEDS[feed])[1], more=FEEDS[feed])
    assert not hasattr(watched.bad_step, "__notes__")


def test_the_feeds_of_a_functions_own_variables():
    code = """
        def train():
            it, rng = (x for x in data), np.random.default_rng(0)
            for _ in range(20):
                step(next(it) * rng.uniform(1, 2))
        train()"""
    watched = assert_stops(code, POISONED)
    assert torch.equal(next(watched.bad_step.variables["it"]), watched.names["data"][POISONED + 1])


def test_an_iterator_as_the_argument():
    names = run_plain("def train_step(it): step(next(it))", set_up())
    watcher, it = gradviz.watch(names["train_step"]), (x for x in names["data"])
    with pytest.raises(gradviz.BadStep, match=f"(?s)step {POISONED}.*row 1 is bad"):
        while True:
            watcher(it)
    assert torch.equal(next(it), names["data"][POISONED + 1])


@pytest.mark.parametrize("fetch", ["next(it)", "it.get_next()"])
def test_a_tf_data_iterator(fetch):
    names = run_plain(f"""
import numpy as np, tensorflow as tf
data = np.arange(1, 81, dtype="float32").reshape(20, 4)
data[7, 2] = -1
it, w = iter(tf.data.Dataset.from_tensor_slices(data)), tf.Variable(1.0)
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.math.log({fetch}) * w)
    w.assign_sub(0.01 * tape.gradient(loss, w))""")
    watcher = gradviz.watch(names["step"])
    with pytest.raises(gradviz.BadStep, match=r"(?s)step 7.*NaN is born in `Log`.*first at \[2\]"):
        while True:
            watcher()
    np.testing.assert_array_equal(next(names["it"]), names["data"][8])


@pytest.mark.slow
@pytest.mark.parametrize("feed", ["data loader", "generator"])
def test_a_compiled_step_that_fetches_is_compiled_no_more_often(feed):
    graphs = []
    for wrap in (lambda step: step, gradviz.watch):
        torch._dynamo.reset()
        graphs.append(0)

        def count(graph, inputs):
            graphs[-1] += 1
            return graph

        names = run_plain("def forward(): return loss_of(fetch())", set_up(None, FEEDS[feed]))
        names["forward"] = torch.compile(names["forward"], backend=count)
        step = wrap(run_plain("def train_step():\n    forward().backward()\n    update()", names)["train_step"])
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(12):
                step()
        graphs.append(len(caught))
    assert graphs[2] == graphs[0] and graphs[3] <= graphs[1]


def test_a_toggle_that_runs_the_step_again_gets_the_bad_batch():
    names = run_plain("""
import queue, tensorflow as tf
it, w, seen = (float(abs(i - 3)) for i in range(9)), tf.Variable(1.0), queue.SimpleQueue()
def step():
    seen.put(x := next(it))
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = tf.square(w) * w
        loss = inner.gradient(y, w) + tf.math.log(w * x)
    w.assign_sub(0.01 * outer.gradient(loss, w))""")
    watcher = gradviz.watch(names["step"])
    with pytest.raises(gradviz.BadStep) as caught:
        while True:
            watcher()
    report = caught.value.report
    report.rerun(stop=[next(node.id for node in report.nodes.values() if node.op == "Square")])
    assert [names["seen"].get() for _ in range(names["seen"].qsize())] == [3, 2, 1, 0, 0, 0]
    assert next(names["it"]) == 1
