"""Real allocations that no machine can serve: a long row times a long column takes 256 TiB."""

import pytest
from contract.programs import Program
from support.cases import alarms

import gradviz

A, B = "p['a']", "p['b']"


def program_with(dialect, w, expression, header=""):
    vectors = (
        f"from {dialect.__name__} import constant\n"
        "ROW, COLUMN = (constant(np.ones(shape, 'float32')) for shape in [(1, 2**23), (2**23, 1)])\n"
    )
    lines = [f"h = {w.tanh(f'x @ {A}')}", f"h = {expression}", f"return {w.mean(f'(h @ {B} - 1) ** 2')}"]
    return Program(dialect, lines, header=vectors + header)


def assert_blames_the_request(program, report):
    assert [finding.kind for finding in alarms(report)] == ["out_of_memory"] and not report.ok, str(report)
    finding = alarms(report)[0]
    assert program.position(finding.source) == 1, str(report)
    assert "A request for 256 TiB" in finding.message and "for the process" in finding.message, str(report)
    assert "gradviz" not in finding.message and "shapes" in finding.fix, str(report)
    return finding


def test_an_op_that_is_refused_memory(dialect, w):
    program = program_with(dialect, w, f"h * {w.mean(w.mean('h') + ' * ROW * COLUMN')}")
    report = program.check()
    assert "1×8388608 float32" in assert_blames_the_request(program, report).message
    assert not program.check(allow="out_of_memory").ok


def test_a_derivative_that_is_refused_memory(dialect, w):
    rule = dialect.CUSTOM_RULE.format(f"upstream * {w.mean('ROW * COLUMN')}")
    program = program_with(dialect, w, "custom(h)", header=rule)
    assert "in the backward pass" in assert_blames_the_request(program, program.check())._title


def test_numpy_that_is_refused_memory_between_ops(dialect, w):
    program = program_with(dialect, w, "h * np.ones(2**45)[0]")
    assert_blames_the_request(program, program.check())


def test_an_exception_that_only_speaks_of_memory_is_the_codes_own(dialect, w):
    program = program_with(dialect, w, "h * int('out of memory')")
    assert [finding.kind for finding in alarms(program.check())] == ["forward_error"]


def test_a_toggle_that_opens_the_way_to_a_huge_derivative(dialect, w, framework):
    if framework == "pytensor":
        pytest.skip("it builds the derivative behind a stop, and runs none of it")
    rule = dialect.CUSTOM_RULE.format(f"upstream * {w.mean('ROW * COLUMN')}")
    program = program_with(dialect, w, w.stop("custom(h)"), header=rule)
    report = program.check()
    (stop,) = alarms(report)
    assert [finding.kind for finding in alarms(report.rerun(release=[stop.node]))] == ["out_of_memory"]


def test_a_watched_backward_pass_raises_what_it_would_alone(dialect, w):
    if reason := getattr(dialect, "WHY_NO_WATCH", None):
        pytest.skip(reason)
    rule = dialect.CUSTOM_RULE.format("upstream * np.ones(2**45)[0]")
    program = program_with(dialect, w, "custom(h)", header=rule)
    step = dialect.descent(program.loss, program.parameters, 0.01)
    with pytest.raises(Exception, match="Unable to allocate") as plain:
        step(program.x)
    with pytest.raises(plain.type):
        gradviz.watch(step)(program.x)
