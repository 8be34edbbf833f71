"""Files from elsewhere: each either opens and works, or is refused in one sentence."""

import json
import os
import subprocess
import sys
from functools import reduce
from operator import getitem

import pytest
from support.saved_reports import VERSION_1

import gradviz
from gradviz.errors import UsageError, WrongValueError
from gradviz.frontends.cli import main
from gradviz.render.export.json_report import MOST_BYTES

TEXT = VERSION_1.read_text()
REMOVED = object()
DEEPLY_NESTED = '{"format": "gradviz", "x": ' + "[" * 10**6 + "]" * 10**6 + "}"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "flow.json"


def edited(place, value):
    document = json.loads(TEXT)
    container = reduce(getitem, place[:-1], document)
    if value is REMOVED:
        del container[place[-1]]
    else:
        container[place[-1]] = value
    return json.dumps(document)


def refusal(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(WrongValueError) as error:
        gradviz.load(path)
    message = str(error.value)
    assert str(path) in message
    assert "\n" not in message
    assert len(message) < len(str(path)) + 400
    return message


def test_a_version_1_file_opens():
    report = gradviz.load(VERSION_1)
    findings = [(found.kind, report.nodes[found.node].op, str(found.source)) for found in report.findings]
    assert findings == [
        ("nonfinite_backward", "Sqrt", "model.py, line 10"),
        ("stop_gradient", "StopGradient", "model.py, line 9"),
    ]
    states = {name: parameter.state for name, parameter in report.parameters.items()}
    assert states == {"gate": "nonfinite", "torso/kernel": "none", "head/kernel": "flowing"}
    assert (report.ok, report.loss) == (False, pytest.approx(4.793228))
    assert "stop_gradient" in report.why("torso/kernel")


def test_findings_are_stored_and_not_worked_out_again(path):
    path.write_text(edited(("diagnosis", "findings", 0, "message"), "As it was said then."))
    assert gradviz.load(path).findings[0].message == "As it was said then."


def test_a_stored_what_if_is_called_one(path):
    path.write_text(edited(("trace", "toggles"), {"release": ["StopGradient-f6f182-0"]}))
    assert str(gradviz.load(path)).startswith("✗ What if: 1 of 3 parameters")


def test_show_prints_and_converts(tmp_path, capsys):
    assert main(["show", str(VERSION_1), "--save", str(tmp_path / "flow.svg")]) == 1
    report = gradviz.load(VERSION_1)
    assert capsys.readouterr().out == f"{report}\n"
    assert (tmp_path / "flow.svg").read_text() == report.to_svg()


def test_show_prints_the_report_even_if_it_cannot_save(capsys):
    assert main(["show", str(VERSION_1), "--save", "flow.png"]) == 2
    assert capsys.readouterr().out == f"{gradviz.load(VERSION_1)}\n"


def test_show_copes_with_an_ascii_terminal(path):
    path.write_text(edited(("diagnosis", "findings", 0, "message"), "梯度"))
    command = [sys.executable, "-m", "gradviz", "show", path]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (result.returncode, rb"\u68af\u5ea6" in result.stdout) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bom_crlf_and_reordered_keys_make_no_difference(path, encoding):
    pretty = json.dumps(json.loads(TEXT), indent=2, sort_keys=True, ensure_ascii=False)
    path.write_bytes(pretty.replace("\n", "\r\n").encode(encoding))
    report, original = gradviz.load(path), gradviz.load(VERSION_1)
    assert (report.findings, report.parameters, report.nodes) == (
        original.findings,
        original.parameters,
        original.nodes,
    )


def test_a_key_from_a_later_release_is_passed_over(path):
    path.write_text(edited(("trace", "nodes", 0, "device"), {"kind": "GPU"}))
    assert str(gradviz.load(path)) == str(gradviz.load(VERSION_1))


def test_deep_nesting_is_refused_under_any_recursion_limit(path):
    path.write_text(DEEPLY_NESTED)
    code = "import sys; from gradviz.frontends.cli import main; sys.setrecursionlimit(10**7); sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", code, "show", path], capture_output=True, text=True)
    assert result.returncode == 2
    assert "nested far more deeply" in result.stderr


def test_a_file_cut_anywhere_is_called_cut(path):
    assert all("cut short" in refusal(path, TEXT[:end]) for end in range(30, len(TEXT) - 1, 97))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("[1, 2]", "not a gradviz report"),
        ('{"cells": [], "name": "gradviz"}', "not a gradviz report"),
        ('<svg class="gradviz"/>', "not a gradviz report"),
        (b"\x89PNG\r\n\x1a\n\xff", "not a gradviz report"),
        (TEXT.encode().replace(b"TensorFlow", b"Tens\xf6rFlow"), "not valid UTF-8"),
        (TEXT + TEXT, "not valid JSON"),
        (TEXT.replace('"NaN"', "NaN"), "NaN needs quotes"),
        (TEXT.replace('"version":1', '"version":' + "9" * 10_000), "not valid JSON"),
        (DEEPLY_NESTED, "nested far more deeply"),
        ('[{"format": "gradviz"}]', "not a gradviz report"),
        (TEXT[:1000].encode("utf-16"), "cut short"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_what_is_no_report_is_refused(path, content, words):
    assert words in refusal(path, content)


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        (("version",), 2, "upgrade gradviz"),
        (("version",), True, "version should be"),
        (("trace",), REMOVED, "trace is missing"),
        (("trace", "nodes", 3, "op"), 7, "trace.nodes[3].op should be text"),
        (("trace", "nodes", 3, "role"), "magic", "'magic', which this gradviz does not know"),
        (("trace", "nodes", 3, "stack"), -1, "row -1 of tables.stacks"),
        (("trace", "nodes", 0, "inputs"), [0], "no earlier node"),
        (("trace", "tensors", 0, "shape"), [2**60] * 3, "no tensor can have"),
        (("tables", "scopes", 0, "parent"), 0, "cycle"),
        (
            ("tables", "scopes"),
            [{"name": "", "type_name": "", "parent": n - 1 if n else None} for n in range(2000)],
            "limit of 1,000",
        ),
        (("diagnosis", "findings", 0, "node"), "nowhere", "a node that does not exist"),
        (("diagnosis", "ok"), True, "contradicts the findings"),
    ],
)
def test_damage_is_named(path, place, value, words):
    assert words in refusal(path, edited(place, value))


def test_an_absurdly_large_file_is_refused_unread(path):
    with path.open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    with pytest.raises(WrongValueError, match="limit of 512 MiB"):
        gradviz.load(path)


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for given, words in [
        (tmp_path / "a", "no file"),
        (tmp_path, "a folder"),
        (tmp_path / "pipe", "pipe"),
        (0, "a str"),
    ]:
        with pytest.raises(UsageError, match=words):
            gradviz.load(given)


def incident(steps, norms, **more):
    return {
        "step": 9,
        "fault": "the loss was NaN or Inf",
        "history": {"steps": steps, "norms": {"head": norms}, **more},
    }


def test_the_run_up_of_a_watched_step_is_read_and_checked(path):
    path.write_text(edited(("trace", "incident"), incident([0, 5, 9], [1.5, None, "NaN"])))
    assert ">head</text>" in gradviz.load(path).to_svg().partition("Gradient norm by layer and step")[2]
    for steps, norms in (([0, 5], [1.0]), ([5, 0], [1.0, 1.0]), ([0], [-1.0])):
        assert "damaged" in refusal(path, edited(("trace", "incident"), incident(steps, norms)))


def edits(value, place=()):
    """Places in a document, each with values that are wrong there in type, in range or in meaning."""
    replacements = {
        bool: [True, False],
        int: [-1, 0, 1, 5, 10**6],
        float: [0, -1.0, 5e-324, 1.7e308, "NaN", "-Infinity"],
        str: ["", "\ud800\0\x1b[2J", "other", "stop", "parameter", "nonfinite"],
        list: [[], [0], [0] * 7],
        dict: [{}],
    }
    if place:
        yield from ((place, new) for new in [REMOVED, None, *replacements.get(type(value), [0, 1.5])])
    if isinstance(value, dict | list):
        # The ends and the middle of a long list stand for the rest.
        keys = value if isinstance(value, dict) else sorted({0, len(value) // 2, len(value) - 1}) if value else ()
        for key in keys:
            yield from edits(value[key], (*place, key))


@pytest.mark.parametrize(
    ("read_every", "draw_every"), [(11, 30), pytest.param(1, 7, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_no_file_that_loads_can_crash_the_report(path, read_every, draw_every):
    opened = 0
    for place, value in list(edits(json.loads(TEXT)))[::read_every]:
        path.write_text(edited(place, value))
        try:
            report = gradviz.load(path)
        except WrongValueError:
            continue
        opened += 1
        try:
            texts = [str(report), repr(report.passes), repr(report.nodes), *map(report.why, report.parameters)]
            texts.append(report.to_graphviz().source)
            if opened % draw_every == 0:
                report.save(path.with_suffix(".html"))
                texts.append(report.to_svg())
            assert all(text.encode() for text in texts)
        except Exception as error:
            error.add_note(f"with {value!r} at {place}")
            raise
    assert opened > draw_every


def test_a_history_s_losses_and_changes_must_fit_its_steps(path):
    whole = incident([0, 9], [1.5, 2.0], losses=[-3.0, "NaN"], changes={"head": [0.1, None]}, types={"head": "Linear"})
    path.write_text(edited(("trace", "incident"), whole))
    assert gradviz.load(path).to_svg().count(">head Linear</text>") == 2
    for more in ({"losses": [1.0]}, {"changes": {"head": [0.1]}}, {"changes": {"head": [0.1, -1.0]}}):
        assert "damaged" in refusal(path, edited(("trace", "incident"), incident([0, 9], [1.5, 2.0], **more)))
