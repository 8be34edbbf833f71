"""The README's code runs as printed, and the manual's links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
from notebook_runs import NOTEBOOKS, executed

CHECKOUT = Path(__file__).parents[1]
README = CHECKOUT / "README.md"
DOCS = sorted((CHECKOUT / "docs").glob("*.md"))
READERS_MODEL = """
import keras, tensorflow as tf
x, y, loss_fn = tf.ones((8, 3)), tf.ones((8, 1)), keras.losses.MeanSquaredError()
layers = keras.layers.Dense(4), keras.layers.Lambda(lambda h: tf.stop_gradient(h)), keras.layers.Dense(1)
model = keras.Sequential([keras.Input((3,)), *layers])
model.compile("sgd", loss_fn)
def train_step(batch): ...
"""


def prose(path):
    if path.suffix == ".ipynb":
        return "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)


def links(path):
    """(file, anchor) of each link that stays in the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(path))
    return [((path.parent / file).resolve() if file else path, anchor) for file, anchor in found]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_cells_find_a_stop_in_the_readers_model(tmp_path):
    *cells, _ = blocks("python")
    proof = "import os; print(report.findings[0].kind, os.listdir())"
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, [READERS_MODEL, *cells, proof])])
    nbformat.write(notebook, tmp_path / "readme.ipynb")
    outputs = [output for cell in executed(tmp_path / "readme.ipynb").cells for output in cell.outputs]
    assert any("error[stop_gradient]" in output.get("data", {}).get("text/plain", "") for output in outputs)
    assert outputs[-1].text == "stop_gradient ['flow.svg']\n"


def test_the_command_prints_what_is_shown(tmp_path):
    (tmp_path / "train.py").write_text(blocks("python")[-1])
    command, shown = blocks("console")[0].removeprefix("$ ").split("\n", 1)
    result = subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.replace(f"{tmp_path}/", "") == shown


def test_every_page_and_notebook_is_listed():
    assert {*DOCS, *NOTEBOOKS} - {file for file, _ in links(README)} == set()


def test_links_lead_somewhere():
    broken = [
        (page.name, file.name, anchor)
        for page in (README, *DOCS, *NOTEBOOKS)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []
