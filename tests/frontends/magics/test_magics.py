"""The magics, in a real IPython, on real TensorFlow."""

import pytest
from IPython.core.error import UsageError

import gradviz
from gradviz.frontends.notebook.magic_line import MAGIC_FLAGS
from gradviz.trace.source import expression

SET_UP = """
import tensorflow as tf
%load_ext gradviz
w = tf.Variable([1.0, 2.0], name="w")
b = tf.Variable(3.0, name="b")
def broken():
    return tf.reduce_sum(tf.stop_gradient(w) * b)
"""


@pytest.fixture
def run(shell):
    """Runs a cell, and gives the report that it kept as `r`."""

    def run(text):
        shell.run_cell(text, store_history=True).raise_error()
        return shell.user_ns.get("r")

    run(SET_UP)
    return run


@pytest.fixture
def refusal(run):
    def refusal(text):
        with pytest.raises(UsageError) as error:
            run(text)
        assert "\n" not in str(error.value)
        return str(error.value)

    return refusal


def states(report):
    return {name: str(parameter.state) for name, parameter in report.parameters.items()}


def place(report):
    source = report.findings[0].source
    return str(source), source.code, expression(source)


def test_outside_a_notebook_the_text_report_is_printed_once(run, capsys):
    report = run("%gradcheck -o r broken()")
    assert states(report) == {"w": "none", "b": "flowing"}
    assert capsys.readouterr().out.count(str(report)) == 1


def test_a_function_of_an_earlier_cell_is_placed_in_that_cell(run):
    source = run("%gradcheck -o r broken()").findings[0].source
    assert (str(source), expression(source)) == ("Cell In[1], line 7", "tf.stop_gradient(w)")


def test_an_assigned_report_is_not_shown(run, capsys):
    assert not run("r = %gradcheck broken()").ok
    assert "stop_gradient" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("above", "line"),
    [("", 1), ("\n\nx = 1\n", 4), ("for _ in range(2):\n    ", 2), ("%%capture\nx = 1\n", 3)],
)
def test_the_line_magic_is_placed_where_it_stands(run, above, line):
    typed = "%gradcheck -o r --ignore größe -tf.reduce_sum(tf.stop_gradient(w) * b)"
    assert place(run(above + typed)) == (f"Cell In[2], line {line}", typed, "tf.stop_gradient(w)")


@pytest.mark.parametrize(
    ("above", "line"),
    [
        ("%%gradcheck -o r\n", 2),
        ("\n\n%%gradcheck -o r  # why?\n\n\n# comment\n", 7),
        ("%%gradcheck -o r\n!echo one \\\n  two\n%xmode Context\nfiles = %sx echo three\n", 6),
        ("%%time\n%%gradcheck -o r\n", 3),
    ],
)
def test_lines_of_a_cell_match_the_screen(run, above, line):
    report = run(above + "h = 2 * tf.stop_gradient(w)\ntf.reduce_sum(h * b)\n")
    assert place(report) == (f"Cell In[2], line {line}", "h = 2 * tf.stop_gradient(w)", "tf.stop_gradient(w)")


def test_an_indented_cell_keeps_its_columns(run):
    report = run("%%gradcheck -o r\n    h = 2 * tf.stop_gradient(w)\n    tf.reduce_sum(h * b)\n")
    assert place(report) == ("Cell In[2], line 2", "h = 2 * tf.stop_gradient(w)", "tf.stop_gradient(w)")


def test_the_same_cell_run_again_gets_its_new_number(run):
    cell = "%%gradcheck -o r\ntf.reduce_sum(tf.stop_gradient(w) * b)"
    assert [place(run(cell))[0] for _ in range(2)] == ["Cell In[2], line 2", "Cell In[3], line 2"]


def test_braces_quotes_and_dollars_reach_python(run, shell):
    run("def noting(*given):\n    global seen\n    seen = given\n    return b * b")
    assert run("""%gradcheck -o r noting({b.name}, "$b {b}", 'it"s')""").loss == 9
    assert shell.user_ns["seen"] == ({"b:0"}, "$b {b}", 'it"s')


@pytest.mark.parametrize(
    ("body", "loss"),
    [
        ("loss = b * 2\nloss * 5", 30),
        ("loss = b * 2", 6),
        ("loss = b * 2\nprint(loss.shape)", 6),
        ("for k in (1.0, 4.0):\n    loss = b * k", 12),
        ("b * 2;", 6),
    ],
)
def test_the_loss_is_the_last_expression_else_the_variable(run, body, loss):
    assert run(f"%%gradcheck -o r\n{body}").loss == loss


def test_a_loss_left_by_an_earlier_cell_is_not_used(run, refusal):
    run("loss = b * 2")
    assert "loss" in refusal("%%gradcheck\ncost = b * 5")


def test_names_stay_assigned_and_weights_do_not_move(run, shell):
    report = run("""%%gradcheck -o r --steps 3
losses = []
for step in range(1000):
    with tf.GradientTape() as tape:
        cost = b * b
    losses.append(cost)
    b.assign_sub(0.25 * tape.gradient(cost, b))
""")
    assert (report.ok, len(report.passes)) == (True, 3)
    assert [float(cost) for cost in shell.user_ns["losses"]][:2] == [9, 2.25]
    assert float(shell.user_ns["b"]) == 3


def test_an_exception_in_the_cell_is_the_result(run, shell):
    report = run("%%gradcheck -o r --wrt model\nh = w * 2\nmodel = {}['missing']")
    assert report.exception == "KeyError: 'missing'"
    assert place(report)[0] == "Cell In[2], line 3"
    assert "h" in shell.user_ns


def test_wrt_may_name_what_the_cell_builds(run):
    report = run("%%gradcheck -o r --wrt {'new': v, 'old': w}\nv = tf.Variable(2.0)\nv * b")
    assert states(report) == {"new": "flowing", "old": "none"}


@pytest.mark.parametrize("option", ["--ignore w", "--allow stop_gradient"])
def test_what_is_intended_becomes_a_note(run, option):
    report = run(f"%gradcheck -o r {option} broken()")
    assert (report.ok, report.findings[0].severity) == (True, "info")


def test_frozen_names_what_must_not_be_trained(run):
    report = run("%gradcheck -o r --frozen w,b* broken()")
    alarms = [(each.kind, each.parameters) for each in report.findings if each.severity != "info"]
    assert alarms == [("leak", ("b",))]


def test_max_ops_cuts_the_run_off(run):
    report = run("%%gradcheck -o r --max-ops 20\nloss = b\nwhile True:\n    loss = loss * 1.0")
    assert not report.ok
    assert "max_ops" in " ".join(report.unchecked)


def test_a_symbolic_loss_takes_its_inputs_and_session_from_the_cell(run):
    report = run("""%%gradcheck -o r --inputs {x: [1.0, 2.0]} --session sess
with tf.Graph().as_default():
    x = tf.compat.v1.placeholder(tf.float32, [2])
    v = tf.Variable([3.0, 4.0], name="v")
    loss = tf.reduce_sum(v * x)
    sess = tf.compat.v1.Session()
    sess.run(v.initializer)
""")
    assert (report.loss, list(states(report).values())) == (11, ["flowing"])


def test_local_variables_are_seen_even_from_a_comprehension(run):
    run("def probe(scale):\n    %gradcheck -o r sum([b * scale for _ in range(2)])")
    assert run("probe(5.0)").loss == 30


def test_autograph_finds_the_source_of_a_checked_cell(run, shell):
    run("""%%gradcheck
!true
@tf.function
def clipped(x):
    if x > 0:
        return x
    return -x
twice = tf.function(lambda x: x * 2 if x > 0 else x)
clipped(b)
""")
    run("values = [float(f(tf.constant(-2.0))) for f in (clipped, twice)]")
    assert shell.user_ns["values"] == [2, -2]


def test_a_toggle_much_later_sees_the_old_names_and_leaves_the_new(run, shell, capsys):
    run("scale, log = 2.0, []")
    report = run("""%%gradcheck -o r --wrt {'w': w, 'b': b}
print("running")
log.append(scale)
scale = scale * 10
with tf.GradientTape() as outer:
    with tf.GradientTape() as inner:
        energy = tf.stop_gradient(b) * b * b * tf.reduce_sum(w)
    penalty = inner.gradient(energy, b) * scale * len(log)
outer.gradient(penalty, [w, b])
""")
    stop = next(node.id for node in report.nodes.values() if node.op == "StopGradient")
    run("scale = None\nlog.append('later')\nlater = 1\ndel energy")
    names = dict(shell.user_ns)
    capsys.readouterr()

    lifted = report.rerun(release=[stop])

    assert (report.loss, lifted.loss) == (2 * 9 * 3 * 20, 3 * 9 * 3 * 20)
    assert shell.user_ns.keys() == names.keys()
    assert all(shell.user_ns[name] is value for name, value in names.items())
    assert shell.user_ns["log"] == ["later"]
    assert capsys.readouterr().out == ""


def test_save_writes_each_file(run, tmp_path):
    report = run("%gradcheck -o r --save 'my flow.json' --save flow.svg broken()")
    assert gradviz.load("my flow.json").findings == report.findings
    assert (tmp_path / "flow.svg").read_text() == report.to_svg()


def test_a_failing_save_loses_no_report(refusal, shell, capsys, tmp_path):
    message = refusal("%gradcheck --save missing/flow.json --save flow.json broken()")
    assert "no folder missing" in message
    assert "_report.save" in message
    assert str(shell.user_ns["_report"]) in capsys.readouterr().out
    assert (tmp_path / "flow.json").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("%gradcheck --verify  # soon", "ran Cell In[1], the cell that ran last"),
        ("%%gradcheck\n\n# nothing yet\n", "has no code to check"),
        ("%%gradcheck broken()\nran = 1", "move 'broken()' to the line below"),
        ("%%gradcheck --verfy\nran = 1", "did you mean --verify?"),
        ("%%gradcheck --allow typo\nran = 1", "not a kind of finding"),
        ("%%gradcheck --save flow.png\nran = 1", ".svg, .html, .json or .dot"),
        ("%%gradcheck --journal missing/crash\nran = 1", "no folder missing"),
        ("%gradcheck broken(", "Cell In[2], line 1 has a syntax error"),
        ("%%gradcheck\nran = 1\n\nb * * 2", "Cell In[2], line 4 has a syntax error"),
        ("%%gradcheck\nran = 1\nif b:\n    w\n  b", "Cell In[2], line 5 has a syntax error"),
        ("%%gradcheck\nran = 1\nreturn b", "Cell In[2], line 3 has a syntax error"),
        ("%gradcheck --wrt modle broken()", "--wrt modle raised NameError"),
        ("%gradcheck broken", "call"),
        ("%%gradcheck\n%gradcheck broken()\nb * b", "A check is already running"),
    ],
)
def test_misuse_gets_one_sentence_and_spoils_nothing(run, refusal, shell, text, message):
    assert message in refusal(text)
    assert "ran" not in shell.user_ns
    assert run("%gradcheck -o r b * b").ok


@pytest.mark.parametrize("text", ["%gradcheck?", "%%gradcheck?", "%gradcheck --help"])
def test_the_help_lists_every_option(run, capsys, text):
    run(text)
    shown = capsys.readouterr().out
    assert [option.name for option in MAGIC_FLAGS if option.help not in shown] == []
