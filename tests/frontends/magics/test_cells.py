"""Ordinary cells are found from their code objects, with the lines that the user sees."""

import subprocess
import sys
import zlib

import pytest

from gradviz.record.source.cells import all_cells, cell_source


def place_of_f(shell, text, **options):
    shell.run_cell(text, **{"store_history": True} | options).raise_error()
    code = shell.user_ns["f"].__code__
    cell = cell_source(code.co_filename)
    line = code.co_firstlineno + cell.first_line - 1
    return cell.name, line, cell.lines[line - 1]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("f = lambda: 1", 1),
        ("\n  \nx = 1\nf = lambda: 1\n\n", 4),
        ("%xmode Context\nf = lambda: 1", 2),
        ("    x = 1\n    f = lambda: 1", 2),
        ("x = 1\r\nf = lambda: 1\r\n", 2),
    ],
)
def test_the_line_is_the_one_on_the_screen(shell, text, line):
    shell.run_cell("pass", store_history=True)
    assert place_of_f(shell, text) == ("Cell In[2]", line, "f = lambda: 1")


def test_magics_are_shown_as_typed(shell):
    shell.run_cell("%xmode Context\nx = 1", store_history=True)
    assert all_cells()[0].lines == ("%xmode Context", "x = 1")


def test_the_code_is_right_after_a_continued_magic(shell):
    assert place_of_f(shell, "%xmode \\\n  Context\nf = lambda: 1")[2] == "f = lambda: 1"


def test_a_run_outside_the_history_is_not_taken_for_the_next_cell(shell):
    shell.run_cell("f = lambda: 1", store_history=False)
    assert place_of_f(shell, "\nx = 2\ny = 3")[1:] == (1, "f = lambda: 1")


def test_all_cells_come_oldest_first(shell):
    for text in ("a = 1", "b = 2", "c = 3"):
        shell.run_cell(text, store_history=True)
    assert [cell.lines for cell in all_cells()] == [("a = 1",), ("b = 2",), ("c = 3",)]


def test_a_file_is_no_cell(shell):
    assert cell_source(__file__) is None


def test_ipython_is_not_imported_for_this():
    code = """
import sys
from gradviz.record.source.cells import all_cells, cell_source
print(cell_source("model.py"), all_cells(), "IPython" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["None", "[]", "False"]


def colab_name(raw, python, number):
    return f"/tmp/ipython-input-{zlib.crc32(raw.encode())}.py"


@pytest.mark.parametrize("naming", [None, colab_name], ids=["ipython", "colab"])
def test_a_cut_in_an_earlier_cell_is_named_and_fixed(shell, naming, monkeypatch):
    if naming:
        monkeypatch.setattr(shell.compile, "get_code_name", naming)
    cut = "\ndef encode():\n    return torch.tensor(a(x).detach().numpy())\n"
    set_up = "import torch\na, b, x = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1), torch.ones(2, 3)"
    for text in (set_up, cut, "1", cut, "%load_ext gradviz", "%gradcheck -o r b(encode()).sum()", "%gradfix"):
        shell.run_cell(text, store_history=True).raise_error()
    report = shell.user_ns["r"]
    assert str(report.findings[0].source) == "Cell In[4], line 3"
    assert "ipython-input" not in str(report)
    assert shell.rl_next_input == "\ndef encode():\n    return a(x)"
    assert report.rerun(fix=report.findings[:1]).ok


def test_a_cut_that_ran_before_the_check_is_found_in_its_cell(shell):
    for text in (
        "import torch, gradviz\na, b, x = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1), torch.ones(2, 3)",
        "features = torch.tensor(a(x).detach().numpy())",
        "r = gradviz.check(lambda: b(features).sum(), wrt=[a, b])",
    ):
        shell.run_cell(text, store_history=True).raise_error()
    [finding] = shell.user_ns["r"].findings
    assert (finding.kind, str(finding.source)) == ("not_recorded", "Cell In[2], line 1")


def test_equal_cells_keep_their_own_numbers(shell):
    for text in ("f = lambda: 1", "g = f", "f = lambda: 1"):
        shell.run_cell(text, store_history=True)
    assert [cell_source(shell.user_ns[name].__code__.co_filename).number for name in "gf"] == [1, 3]
