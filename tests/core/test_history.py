"""The history of a watched run: its bounds, and its picture."""

import math
import re
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from gradviz.record.readings import Reading
from gradviz.render.history import history_svg
from gradviz.trace.model import History
from gradviz.watching.samples import MOST_SAMPLES, Samples

HOSTILE = "<script>\"'\\\x00模型" + "x" * 10_000


def reading_of(*names, **more):
    return Reading(True, norms=dict.fromkeys(names, 1.0), **more)


def test_a_long_run_keeps_its_start_an_even_spread_and_all_of_its_run_up():
    samples = Samples()
    for step in range(0, 1_000_000, 50):
        samples.add(step, Reading(True, norms={"dense/kernel": 3.0 * step, "dense/bias": 4.0 * step}))
    steps, norms = samples.by_layer()["dense"]
    assert len(steps) <= MOST_SAMPLES
    assert steps == sorted(set(steps))
    assert steps[0] == 0
    assert steps[-128:] == list(range(1_000_000 - 128 * 50, 1_000_000, 50))
    assert max(later - earlier for earlier, later in pairwise(steps)) < 20_000
    assert norms == pytest.approx([5.0 * step for step in steps])


def test_parameters_are_grouped_by_layer():
    samples = Samples()
    samples.add(0, reading_of("net.0.weight", "net.0.bias", "a/b/kernel", "w", "layers/0", "self.scale"))
    assert list(samples.by_layer()) == ["net.0", "a/b", "w", "layers/0", "self.scale"]


def test_two_layers_of_one_name_stay_apart():
    samples = Samples()
    samples.add(0, reading_of("block.weight", "block.bias", "block.weight#2", "block.bias#2"))
    assert list(samples.by_layer()) == ["block", "block#2"]


@pytest.mark.parametrize("layers", [0, 1, 400])
@pytest.mark.parametrize("count", [1, 97, 512])
def test_the_picture_is_small_and_names_stay_text(layers, count):
    values = [0.0, math.nan, math.inf, None, 5e-324, 1e308, 1.0]
    names = [f"{number}{HOSTILE}" for number in range(layers)]
    norms = {name: tuple(values[(row + step) % 7] for step in range(count)) for row, name in enumerate(names)}
    losses = tuple([*values, -1e308][step % 8] for step in range(count))
    steps = tuple(step**2 for step in range(count))
    picture = history_svg(History(steps, norms, losses, norms, dict.fromkeys(names, HOSTILE)))
    root = ElementTree.fromstring(picture)
    assert len(picture) < 80_000
    assert not [element for element in root.iter() if "script" in element.tag]
    assert ("<script>" in "".join(root.itertext())) == bool(layers)
    assert not [path for path in root.iter() if re.search("nan|inf", path.get("d", ""))]


def test_the_picture_has_the_loss_and_names_layers_by_their_type():
    samples = Samples()
    changes = {"3.weight": 0.01, "3.bias": math.inf}
    samples.add(0, reading_of("3.weight", "3.bias", loss=-2.5, changes=changes, layer_types={"3.weight": "Linear"}))
    assert samples.history() == History((0,), {"3": (2**0.5,)}, (-2.5,), {"3": (0.01,)}, {"3": "Linear"})
    texts = list(ElementTree.fromstring(history_svg(samples.history())).itertext())
    assert texts.count("3 Linear") == 2 and "Loss: -2.5" in texts


def test_a_run_that_counts_again_replaces_the_samples_from_there_on():
    samples = Samples()
    for step in (0, 50, 100, 150, 100, 100):
        samples.add(step, reading_of("w", loss=step))
    assert samples.history().steps == (0, 50, 100)
