"""The widget on real models, in real JupyterLab and Notebook 7. The tests share one kernel."""

import re

import nbformat
import pygraphviz
import pytest
from frontends.browser.driver import MISPLACED_TEXT, SCREENSHOTS, Widget
from playwright.sync_api import expect

import gradviz

SET_UP = "import pathlib, gradviz\nfrom render import models"


@pytest.fixture(scope="module")
def lab(server):
    server.write("widget.ipynb", "")
    notebook = server.open("widget.ipynb")
    notebook.run(SET_UP)
    return notebook


@pytest.fixture
def dqn(lab):
    return lab.show("report = gradviz.check(models.dqn())\nreport")


@pytest.mark.parametrize(
    ("model", "culprit"),
    [
        pytest.param("resnet50", "tf.stop_gradient(features)", marks=pytest.mark.slow),
        ("transformer", "tf.math.log(hidden)"),
        ("rnn", "tf.sqrt(tf.reduce_sum(drive * drive, 1, keepdims=True))"),
        ("gan", "tf.round(generator(noise))"),
    ],
)
def test_a_large_model_opens_readable_on_its_culprit(lab, model, culprit):
    widget = lab.show(f"gradviz.check(models.{model}())")
    assert widget.root.bounding_box()["width"] < 950
    expect(widget.panel.locator("u")).to_have_text(culprit)
    assert widget.is_in_view(widget.selected)
    assert widget.scale() >= 0.8
    assert widget.misplaced_text() == []
    widget.screenshot(f"{model}-light")
    lab.set_theme("Dark")
    try:
        expect(widget.root).to_have_css("background-color", "rgb(21, 24, 28)")
        widget.screenshot(f"{model}-dark")
    finally:
        lab.set_theme("Light")


def test_a_box_opens_in_place_and_closes_again(dqn):
    folded = dqn.root.get_by_role("treeitem", name="torso", expanded=False).last
    before, labels = folded.bounding_box(), dqn.boxes.count()
    dqn.click(folded.locator(".gv-opener"))
    expect(dqn.selected).to_have_attribute("aria-expanded", "true")
    after = dqn.selected.bounding_box()
    assert after["y"] == pytest.approx(before["y"], abs=2)
    assert after["x"] + after["width"] / 2 == pytest.approx(before["x"] + before["width"] / 2, abs=2)
    expect(dqn.box("norm")).to_be_attached()
    dqn.screenshot("opened")
    dqn.click(dqn.selected.locator(".gv-opener"))
    expect(dqn.boxes).to_have_count(labels)


@pytest.mark.parametrize(("clicks", "broken"), [(5, False), (4, True)])
def test_quick_clicks_on_a_switch_all_count(dqn, clicks, broken):
    with dqn.answered():
        dqn.selected.locator(".gv-switch").evaluate("(it, n) => { while (n--) it.click() }", clicks)
    assert (dqn.root.locator(".gv-world .gv-broken").count() > 0) == broken
    assert ("what if" in dqn.root.locator("header").inner_text()) != broken


def test_several_toggles_undo_and_reset(dqn):
    dqn.click("Let the gradient through")
    expect(dqn.panel.locator(".gv-gone")).to_have_count(1)
    with dqn.answered():
        dqn.root.get_by_role("combobox", name="Find").fill("advantage")
    with dqn.answered():
        dqn.root.get_by_role("option", name="layer").first.click()
    dqn.screenshot("inspector")
    dqn.click("Stop at its output")
    expect(dqn.panel.locator(".gv-toggle")).to_have_count(2)
    dqn.screenshot("two-toggles")
    dqn.click("Undo")
    expect(dqn.panel.locator(".gv-toggle")).to_have_count(1)
    dqn.click("Reset")
    expect(dqn.verdict).to_contain_text("4 of 8")


def test_a_rerun_shows_its_progress_and_then_its_error(lab, dqn):
    lab.run(
        "import time\n"
        "def fail(toggles):\n"
        "    while not pathlib.Path('go').exists(): time.sleep(0.05)\n"
        "    raise MemoryError('<b>no room</b>')\n"
        "report._with_toggles = fail"
    )
    with dqn.answered():
        dqn.root.get_by_role("button", name="Let the gradient through").click()
        expect(dqn.root.get_by_role("status")).to_contain_text("Rerunning")
        lab.page.evaluate("jupyterapp.serviceManager.contents.save('go', {type: 'file', format: 'text', content: ''})")
    expect(dqn.root.get_by_role("alert")).to_have_text("MemoryError: <b>no room</b>")
    expect(dqn.verdict).to_contain_text("4 of 8")


def test_the_keyboard_does_everything_and_the_notebook_sees_none_of_it(lab, dqn):
    cells = lab.page.evaluate("jupyterapp.shell.currentWidget.content.widgets.length")
    dqn.canvas.focus()
    dqn.press("ArrowUp")
    expect(dqn.selected).to_have_accessible_name(re.compile("^torso.*broken path"))
    dqn.press("Enter")
    expect(dqn.selected).to_have_attribute("aria-expanded", "true")
    dqn.press("ArrowLeft")
    expect(dqn.selected).to_have_attribute("aria-expanded", "false")
    dqn.press("ArrowDown")
    dqn.press("t")
    expect(dqn.root.get_by_role("img", name="ok", exact=True)).to_be_visible()
    dqn.press("z")
    expect(dqn.verdict).to_contain_text("4 of 8")
    scale = dqn.scale()
    for key in "+ab":
        lab.page.keyboard.press(key)
    assert dqn.scale() > scale
    with dqn.answered():
        lab.page.keyboard.type("/softmax")
    expect(dqn.root.get_by_role("listbox")).to_have_text("Nothing matches.")
    assert lab.page.evaluate("jupyterapp.shell.currentWidget.content.widgets.length") == cells


def test_slash_replaces_the_old_query_and_escape_returns_to_the_notebook(lab, dqn):
    field = dqn.root.get_by_role("combobox", name="Find")
    dqn.canvas.click(position={"x": 3, "y": 3})
    for query in ("advantage", "torso/norm"):
        with dqn.answered():
            lab.page.keyboard.type(f"/{query}")
        expect(field).to_have_value(query)
        expect(dqn.root.get_by_role("option").first).to_contain_text(query)
        dqn.press("Enter")
        expect(dqn.selected).to_have_accessible_name(re.compile(f"^{query.rpartition('/')[2]}"))
    cells = lab.page.evaluate("jupyterapp.shell.currentWidget.content.widgets.length")
    lab.page.keyboard.press("Escape")
    lab.page.keyboard.press("b")
    lab.page.wait_for_function(f"jupyterapp.shell.currentWidget.content.widgets.length === {cells + 1}")


def test_a_selected_box_is_brought_into_view(lab, dqn):
    dqn.canvas.focus()
    for key in "++++":
        lab.page.keyboard.press(key)
    hidden = next(box for box in dqn.boxes.all() if not dqn.is_in_view(box))
    with dqn.answered():
        hidden.dispatch_event("click")
    assert dqn.is_in_view(dqn.selected)
    size = lab.page.viewport_size
    lab.page.set_viewport_size({**size, "height": 450})
    try:
        dqn.canvas.focus()
        for key in ("End", "Home"):
            dqn.press(key)
            expect(dqn.selected).to_be_in_viewport(ratio=0.9)
    finally:
        lab.page.set_viewport_size(size)


def test_the_wheel_scrolls_the_notebook_and_only_with_control_zooms(lab, dqn):
    lab.run("print('\\n' * 40)")
    dqn.canvas.hover()
    scale, top = dqn.scale(), dqn.root.bounding_box()["y"]
    lab.page.mouse.wheel(0, 60)
    lab.page.wait_for_function(
        "([it, top]) => it.getBoundingClientRect().y < top", arg=[dqn.root.element_handle(), top]
    )
    assert dqn.scale() == scale
    lab.page.keyboard.down("Control")
    lab.page.mouse.wheel(0, -100)
    lab.page.keyboard.up("Control")
    expect(dqn.root.locator(".gv-world")).not_to_have_attribute("style", re.compile(rf"scale\({scale:g}\)"))
    before = dqn.selected.bounding_box()
    lab.page.mouse.down()
    middle = dqn.canvas.bounding_box()
    lab.page.mouse.move(middle["x"] + middle["width"] / 2 + 50, middle["y"] + middle["height"] / 2)
    lab.page.mouse.up()
    assert dqn.selected.bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=2)


def test_the_parameters_sort_and_their_plot_shows_vanishing(lab):
    widget = lab.show("gradviz.check(models.deep_sigmoids())")
    widget.tab("Parameters")
    heights = (
        widget.panel.locator(".gv-plot")
        .first.locator("circle")
        .evaluate_all("all => all.map(it => it.cy.baseVal.value)")
    )
    assert len(heights) == 48 and heights[0] - heights[-1] > 80
    widget.screenshot("parameters")
    for _ in range(2):
        widget.panel.get_by_role("button", name="gradient").click()
    norms = [float(row[-1]) for row in widget.table("Parameters")]
    assert norms == sorted(norms, reverse=True)


def test_the_pass_picker_and_a_straight_through_trial(lab):
    widget = lab.show("gradviz.check(models.gan())")
    picker = widget.root.get_by_label("Backward pass")
    expect(picker).to_have_value("1")
    with widget.answered():
        picker.select_option("0")
    expect(widget.root.locator(".gv-world .gv-broken")).to_have_count(0)
    widget.click(widget.panel.locator("article > button").first)
    expect(picker).to_have_value("1")
    widget.click("Try straight-through")
    expect(widget.panel.locator(".gv-gone")).to_have_count(1)
    widget.screenshot("straight-through")


def test_two_widgets_keep_apart_and_a_narrow_one_stacks(lab, dqn):
    other = lab.show("report")
    other.click("Let the gradient through")
    expect(dqn.verdict).to_contain_text("4 of 8")
    other.click("Reset")
    size = lab.page.viewport_size
    lab.page.set_viewport_size({"width": 560, "height": 1400})
    try:
        expect(other.root.locator(".gv-panel")).to_have_css("border-left-width", "0px")
        assert other.panel.bounding_box()["y"] > other.canvas.bounding_box()["y"]
        expect(other.selected).to_be_in_viewport(ratio=1)
        assert other.root.evaluate("root => root.scrollWidth <= root.clientWidth")
        other.screenshot("narrow")
    finally:
        lab.page.set_viewport_size(size)


def test_exports_hold_what_is_now_seen_and_the_page_works_offline(lab, dqn, chromium, tmp_path):
    dqn.click(dqn.root.get_by_role("treeitem", name="torso", expanded=False).last.locator(".gv-opener"))
    assert ">norm<" in dqn.export("svg", tmp_path).read_text()
    labels = [node.attr["label"] for node in pygraphviz.AGraph(str(dqn.export("dot", tmp_path)))]
    assert any(label.startswith("norm") for label in labels)
    assert gradviz.load(dqn.export("json", tmp_path)).findings[0].kind == "stop_gradient"

    page = chromium.new_page(offline=True, viewport={"width": 1100, "height": 800})
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(dqn.export("html", tmp_path).as_uri())
    expect(page.locator("u")).to_have_text("tf.stop_gradient(torso(state))")
    page.get_by_role("treeitem", name="norm").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("LayerNormalization")
    before = page.locator(".gv-world").bounding_box()
    page.get_by_role("button", name="Zoom in").click()
    assert page.locator(".gv-world").bounding_box()["width"] > before["width"]
    page.get_by_role("treeitem", name="norm").dblclick()
    expect(page.get_by_role("treeitem", name="MatMul").first).to_be_attached()
    page.screenshot(path=SCREENSHOTS / "page.png")
    assert len(requests) == 1


def test_a_loaded_report_opens_and_says_why_it_cannot_toggle(lab):
    widget = lab.show("gradviz.check(models.through_numpy()).save('flow.json')\ngradviz.load('flow.json')")
    expect(widget.panel).to_contain_text("loaded from a file")
    expect(widget.root.locator(".gv-world .gv-inferred").first).to_contain_text("inferred")
    widget.screenshot("inferred")


def test_what_was_not_checked_stands_beside_the_verdict(lab):
    widget = lab.show("gradviz.check(models.rnn(), max_ops=500)")
    expect(widget.root.locator("header")).to_contain_text(re.compile("Not checked.*max_ops"))
    widget.screenshot("unchecked")


def test_the_call_stack_the_inspector_and_hidden_ops_come_on_request(lab):
    widget = lab.show("gradviz.check(models.transformer())")
    frame = widget.panel.get_by_text("in loss")
    expect(frame).to_be_hidden()
    widget.panel.get_by_text("Call stack").click()
    expect(frame).to_be_visible()
    widget.click(widget.selected)
    expect(widget.panel).to_contain_text(re.compile(r"Inf of 512, first at \[\d"))
    expect(widget.panel.get_by_role("img", name="Histogram").first).to_be_visible()
    before = widget.box("embed").get_attribute("aria-label")
    widget.click(widget.root.get_by_label("Hidden ops"))
    expect(widget.root.get_by_label("Hidden ops")).to_be_checked()
    expect(widget.root.get_by_role("treeitem", name=before, exact=True)).to_have_count(0)
    widget.screenshot("hidden-ops")


def test_hostile_names_stay_text_everywhere(lab, chromium, tmp_path):
    widget = lab.show("loss, wrt = models.hostile(pathlib.Path.cwd())\ngradviz.check(loss, wrt=wrt)")
    widget.screenshot("hostile")
    assert widget.misplaced_text() == []
    for tab in ("Findings", "Inspector", "Parameters"):
        widget.tab(tab)
        expect(widget.panel).to_contain_text("<script>window.hacked=1")
        assert widget.panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    assert widget.root.locator("script, img").count() == 0
    assert lab.page.evaluate("window.hacked") is None
    page = chromium.new_page(offline=True)
    for extension in ("html", "svg"):
        page.goto(widget.export(extension, tmp_path).as_uri())
        expect(page.locator(":root")).to_contain_text("<script>window.hacked=1")
        assert page.evaluate("window.hacked") is None
    assert page.locator("svg").evaluate(MISPLACED_TEXT) == []
    page.locator("svg").screenshot(path=SCREENSHOTS / "hostile-svg.png")


def test_saved_outputs_stay_small(lab, server):
    widget = lab.show("gradviz.check(models.transformer())")
    for _ in range(30):
        with widget.answered():
            widget.root.get_by_role("treeitem", expanded=False).first.locator(".gv-opener").dispatch_event("click")
    assert widget.boxes.count() > 60
    assert widget.misplaced_text() == []
    lab.command("docmanager:save")
    cells = nbformat.read(server.root / "widget.ipynb", 4).cells
    assert "text/html" in cells[-1].outputs[-1].data
    assert max(len(nbformat.v4.writes(nbformat.v4.new_notebook(cells=[cell])).encode()) for cell in cells) < 300_000


@pytest.mark.slow
def test_notebook_7(server):
    server.write("seven.ipynb", "")
    notebook = server.open("seven.ipynb", application="notebooks")
    widget = notebook.show(f"{SET_UP}\ngradviz.check(models.dqn())")
    expect(notebook.page.locator("img[class^=gradviz-still]")).to_be_hidden()
    widget.click("Let the gradient through")
    expect(widget.panel.locator(".gv-gone")).to_have_count(1)
    notebook.page.screenshot(path=SCREENSHOTS / "notebook-7.png")


def test_a_watcher_plots_live_and_its_bad_step_opens_with_toggles(lab):
    cell = lab.run(
        """\
import tensorflow as tf
w, v = tf.Variable([1.0, 2.0], name="w"), tf.Variable(1.0, name="v")
@tf.function
def train_step(x):
    with tf.GradientTape() as tape:
        root = tf.sqrt(tf.reduce_sum(w * x))
        loss = root + v * tf.reduce_sum(w)
    return tape.gradient(loss, [w, v])
step = gradviz.watch(train_step, every=2)
step"""
    )
    plot = cell.get_by_role("img", name="Gradient norms")
    empty = plot.get_attribute("src")
    widget = lab.show("for size in range(40, -1, -1):\n    step(tf.fill([2], float(size)))")
    expect(plot).not_to_have_attribute("src", empty)
    expect(widget.verdict).to_contain_text("Step 40")
    expect(widget.root.get_by_role("img", name="Gradient norm by layer")).to_contain_text("NaN or Inf")
    widget.screenshot("watch-function")
    widget.tab("Inspector")
    widget.click("Stop the gradient")
    expect(widget.verdict).to_contain_text("Step 40: Gradients flow")


DIGITS = """\
%load_ext gradviz
import torch
from sklearn.datasets import load_digits
from torch import nn

digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32), torch.tensor(digits.target)

def start(count):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))
    batches = [(images[rows], labels[rows]) for rows in torch.randint(len(images), (count, 32))]
    return model, torch.optim.Adam(model.parameters(), 0.002), batches"""
LOOP = """\
for pixels, y in batches:
    scores = model(torch.log(1 + pixels))
    loss = nn.functional.cross_entropy(scores, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()"""
PLOT = "Gradient norms by layer and step"


@pytest.fixture(scope="module")
def training(server):
    server.write("watch.ipynb", "")
    notebook = server.open("watch.ipynb", scale=2)  # the screenshot is the one in docs/images
    notebook.page.set_viewport_size({"width": 1080, "height": 1700})
    notebook.run(DIGITS)
    return notebook


def test_an_unchanged_loop_is_watched_to_its_bad_batch(training):
    same = "print('same:', all(map(torch.equal, model.parameters(), plain.parameters())))"
    training.run(f"model, optimizer, batches = start(613)\n{LOOP}\nplain = model")

    training.run("model, optimizer, batches = start(613)")
    healthy = training.run(f"%%gradcheck --watch\n{LOOP}")
    expect(healthy).to_contain_text("None of 613 steps went bad.")
    expect(healthy.get_by_alt_text(PLOT)).to_have_count(1)
    expect(training.run(same)).to_contain_text("same: True")

    training.run("model, optimizer, batches = start(700)\nbatches[613][0][5, 20] = -999")
    cell = training.run(f"%%gradcheck --watch\n{LOOP}")
    widget = Widget(cell.locator(".gv-root"))
    expect(widget.verdict).to_contain_text("Step 613")
    expect(widget.selected).to_have_accessible_name(re.compile(r"^log.*, line 3.*born here"))
    expect(widget.panel.locator("u")).to_have_text("torch.log(1 + pixels)")
    run_up = widget.root.get_by_role("img", name="Gradient norm by layer")
    expect(run_up).to_contain_text(re.compile("Loss: NaN.*4 Linear.*Relative change.*4 Linear.*613"))
    assert run_up.evaluate(MISPLACED_TEXT) == []
    plot, error = cell.get_by_alt_text(PLOT), cell.locator('[data-mime-type="application/vnd.jupyter.stderr"]')
    expect(error).to_have_text(
        "BadStep: At step 613, the loss was NaN or Inf. The step was undone. "
        "The weights are those from before step 613."
    )
    assert plot.bounding_box()["y"] < widget.root.bounding_box()["y"] < error.bounding_box()["y"]
    widget.screenshot("watch")
    expect(training.run(same)).to_contain_text("same: True")


def test_a_plot_appears_once_for_each_watcher_that_is_in_use(training):
    def plots(code):
        cell = training.run(f"{code}\nprint('has', 'ended')")
        expect(cell).to_contain_text("has ended")
        return cell.get_by_alt_text(PLOT).count()

    step = (
        "import gradviz\nweight = nn.Parameter(torch.ones(1))\nstep = lambda: torch.autograd.grad(2 * weight, weight)"
    )
    assert plots(f"{step}\none, other = gradviz.watch(step, every=1), gradviz.watch(step, every=1)") == 0
    assert plots("for _ in range(3):\n    one()\n    other()") == 2
    assert plots("one()\ndisplay(one)") == 1
    assert plots("one()") == 0, "it has been placed in the cell above"
    assert plots("for epoch in range(3):\n    gradviz.watch(step)()") == 1
