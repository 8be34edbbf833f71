"""Every notebook runs, and is committed with the pictures that it draws. The browser's tests run the tour."""

import re

import nbformat
import pytest
from notebook_runs import NOTEBOOKS, executed


def pictures(notebook):
    """For each picture, the kinds of its errors and warnings."""
    outputs = (output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
    drawn = (data["text/plain"] for data in outputs if "<img" in data.get("text/html", ""))
    return [re.findall(r"^(?:error|warning)\[(\w+)\]", text, re.MULTILINE) for text in drawn]


@pytest.mark.parametrize("path", [path for path in NOTEBOOKS if path.stem != "tour"], ids=lambda path: path.stem)
def test_a_notebook_finds_what_it_shows(path):
    committed = pictures(nbformat.read(path, 4))
    assert any(committed) and pictures(executed(path)) == committed
