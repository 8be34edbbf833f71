"""Objects that existed before a check are as they were, and what cannot be put back is named."""

import collections
import copy
import dataclasses
import importlib
import queue
import random
import shutil
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from support.witness import Witness
from traitlets.config import Config

import gradviz

epoch = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    best: float = 9.0


class Schedule:
    made = 0

    def __init__(self):
        self.rates = collections.deque([0.1], maxlen=2)
        self.seen = {"a"}
        self.by_name = collections.OrderedDict(a=1, b=2)
        self.average = np.zeros(3)
        self.stop = Slotted()
        self.doomed = 1

    def advance(self):
        Schedule.made += 1
        self.rates.extend([0.2, 0.3]), self.seen.add("b"), self.by_name.move_to_end("a")
        self.average += 1
        self.stop.best, self.added = 1.0, True
        del self.doomed


def test_attributes_items_and_names_are_put_back(step):
    schedule, count = Schedule(), 0

    def train():
        global epoch
        nonlocal count
        step(), schedule.advance()
        epoch, count = epoch + 1, count + 1

    assert gradviz.check(train).ok
    np.testing.assert_equal(vars(schedule), vars(Schedule()))
    assert (list(schedule.by_name), Schedule.made, epoch, count) == (["a", "b"], 0, 0, 0)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda source: source.random()),
        (np.random.RandomState, lambda source: source.randn()),
        (random.Random, lambda source: source.random()),
        (lambda seed: torch.Generator().manual_seed(seed), lambda source: torch.rand(1, generator=source).item()),
    ],
)
def test_a_generator_draws_the_same_again(make, draw, step):
    source = make(0)
    gradviz.check(lambda: (draw(source), step()))
    assert draw(source) == draw(make(0))


def test_what_the_code_does_to_a_model_and_its_optimizer_is_undone(model, optimizer, step):
    step()
    weights, state = copy.deepcopy(model.state_dict()), copy.deepcopy(optimizer.state_dict())
    other = copy.deepcopy(state)
    other["state"][0]["exp_avg"] += 1

    def train():
        model.load_state_dict({name: weight + 1 for name, weight in weights.items()})
        optimizer.load_state_dict(other)
        optimizer.param_groups[0]["lr"] = 5.0
        step()
        model.eval().double()[0].requires_grad_(False)
        model[2] = torch.nn.Identity()

    assert gradviz.check(train).exception is None
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == state["param_groups"]
    assert model.training
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_paddle_layer_that_the_code_casts_is_put_back():
    import paddle

    layer = paddle.nn.Linear(4, 1)
    optimizer, before = paddle.optimizer.SGD(0.1, layer.parameters()), layer.weight.numpy().copy()

    def train():
        layer.to(dtype="float64").eval()
        layer(paddle.ones([2, 4], "float64")).sum().backward()
        optimizer.step()

    assert gradviz.check(train).ok
    np.testing.assert_array_equal(layer.weight.numpy(), before, strict=True)
    assert layer.training
    layer(paddle.ones([2, 4])).sum().backward()


def test_gradient_hooks_are_put_back(model, step):
    calls = Witness()
    old = model[0].bias.register_hook(lambda gradient: calls("old"))
    gradviz.check(lambda: step(old.remove(), model[0].weight.register_hook(lambda gradient: calls("new"))))
    assert calls.take() == ["new"]
    step()
    assert calls.take() == ["old"]


def test_a_module_that_the_code_imports_again_is_put_back(step, folder, monkeypatch):
    def train():
        from rehearsed_progress import advance

        step(advance())

    (folder / "rehearsed_progress.py").write_text("count = 0\ndef advance():\n    global count\n    count += 1\n")
    monkeypatch.syspath_prepend(folder)
    progress = importlib.import_module("rehearsed_progress")
    gradviz.check(train)
    assert progress.count == 0


def test_a_data_set_takes_no_more_memory(step):
    images, records = np.ones((64, 2**17)), [{"index": index} for index in range(100_000)]
    gradviz.check(step)
    tracemalloc.start()
    try:
        gradviz.check(lambda: step(images[0], records[0]))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < images.nbytes / 10


def test_large_data_that_the_code_changes_in_place_is_put_back(step):
    def make():
        numbers = np.arange(2.0**21)
        return numbers.reshape(2, -1).copy(), numbers.reshape(64, 64, -1).T[::-2], list(range(600_000))

    def train():
        np.divide(images, 255, out=images)
        buffer[7, 3] = np.nan
        order.reverse()
        step()

    images, buffer, order = make()
    assert gradviz.check(train).unchecked == []
    assert all(map(np.array_equal, (images, buffer, order), make()))


def test_a_table_that_the_code_changes_in_place_is_put_back(step):
    pandas = pytest.importorskip("pandas")

    def make():
        table = pandas.DataFrame({"price": np.arange(2.0**20), "rooms": 3, "town": "a", "age": 1.0})
        return table.astype({"rooms": "Int64", "town": "category"})

    def train():
        table.loc[5, ["age", "rooms"]] = 9
        table["price"] /= 1000
        table["new"] = table.pop("town")
        table.drop(index=3, inplace=True)
        step()

    table = make()
    assert gradviz.check(train).unchecked == []
    pandas.testing.assert_frame_equal(table, make())


@pytest.mark.parametrize("make", [queue.Queue, queue.LifoQueue, queue.PriorityQueue])
def test_a_queue_gets_its_items_back(make, step):
    jobs, untouched = make(), make()
    for job in (2, 1, 3):
        jobs.put(job), untouched.put(job)
    assert gradviz.check(lambda: step(jobs.get(), jobs.task_done(), jobs.get(), jobs.put(7))).unchecked == []
    assert (jobs.queue, jobs.unfinished_tasks) == (untouched.queue, 3)


def test_a_queue_that_another_thread_fills_is_named_and_loses_nothing_else(step):
    batches = queue.Queue(1)
    producer = threading.Thread(target=lambda: [batches.put(batch) for batch in range(4)], daemon=True)
    producer.start()
    report = gradviz.check(lambda: step(batches.get(), batches.get()))
    assert "may have moved on: `batches`" in " ".join(report.unchecked)
    assert [batches.get(timeout=5), batches.get(timeout=5)] == [2, 3]


def test_what_cannot_be_put_back_is_named(step, monkeypatch):
    batches, images, records = iter(range(10)), np.ones(2**20), [{"pixel": 255} for _ in range(30_000)]

    def train():
        np.negative(images, out=images)
        for record in records:
            record["pixel"] /= 255
        step(next(batches))

    almost_full = shutil.disk_usage(".")._replace(free=images.nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: almost_full)
    unchecked = " ".join(gradviz.check(train).unchecked)
    assert "may have moved on: `batches`" in unchecked
    assert "not put back, in `images` and `records`" in unchecked


def test_a_toggle_starts_from_the_objects_of_the_first_run(step):
    counts, seen = {"epoch": 0}, Witness()

    def train():
        seen(counts["epoch"])
        counts["epoch"] += 1
        step(), step()

    report = gradviz.check(train)
    counts["epoch"] = 7
    report.rerun(stop=[next(node.id for node in report.nodes.values() if node.op == "tanh")])
    assert seen.take() == [0, 0]
    assert counts == {"epoch": 7}


def test_a_shuffled_pipeline_is_named(step):
    import tensorflow as tf

    plain, shuffled = tf.data.Dataset.range(4).batch(2), tf.data.Dataset.range(4).shuffle(4, seed=1).batch(2)
    report = gradviz.check(lambda: step(list(plain), list(shuffled)))
    assert report.unchecked == ["An iterator cannot be put back, and may have moved on: `shuffled`."]


def test_names_that_held_weights_hold_them_again(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython puts its own there
    old = {"best": torch.nn.Linear(9, 9).state_dict(), "scale": torch.tensor(5.0, requires_grad=True), "net": model}
    names = {"torch": torch, "loss": torch.tensor(9.0), **old}
    cell = """%%gradcheck -o report
net, scale = torch.nn.Linear(2, 1), torch.tensor(1.0, requires_grad=True)
optimizer, best = torch.optim.SGD(net.parameters(), 0.1), net.state_dict()
loss = scale * net(torch.ones(2)).sum()
"""
    shell = InteractiveShell.instance(user_ns=names, config=Config({"HistoryManager": {"enabled": False}}))
    try:
        shell.run_line_magic("load_ext", "gradviz")
        shell.run_cell(cell).raise_error()
    finally:
        shell.extension_manager.unload_extension("gradviz")
        InteractiveShell.clear_instance()
    assert all(names[name] is value for name, value in old.items())
    assert names["loss"] != 9.0
    assert "the cell's own: `optimizer`" in " ".join(names["report"].unchecked)
