"""Whatever is public at a release is kept for good, so nothing becomes public by accident."""

import inspect

import pytest
import tensorflow as tf

import gradviz

MEMBERS = {
    "report": "ok findings parameters nodes passes loss exception unchecked why rerun assert_ok save to_svg "
    "to_graphviz close",
    "finding": "kind severity node source parameters message fix patch",
    "source": "file line code",
    "parameter": "state norm shape dtype change",
    "node": "id op scope source inputs",
    "pass": "loss source parameters",
    "watcher": "history save",
    "bad step": "step report variables",
}
SIGNATURES = {
    "check": "(target, /, *args, wrt=None, ignore=(), allow=(), frozen=(), steps=2, verify=False, compiled=True, "
    "inputs=None, session=None, journal=None, max_ops=1000000, **unknown)",
    "watch": "(target, /, *, wrt=None, every=50, save=None)",
    "load": "(path)",
}


@pytest.fixture(scope="module")
def used():
    """One of each, after real use, since an attribute may be set late."""
    weight = tf.Variable(0.0)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.sqrt(weight)
        weight.assign_sub(tape.gradient(loss, weight))

    with gradviz.watch(step) as watcher, pytest.raises(gradviz.BadStep) as raised:
        watcher()
    report = raised.value.report
    report.rerun().to_svg()
    finding, (parameter,) = report.findings[0], report.parameters.values()
    things = report, finding, finding.source, parameter, report.nodes[finding.node], report.passes[0], watcher
    return dict(zip(MEMBERS, (*things, raised.value), strict=True))


def test_the_package_lists_only_its_public_names(used):
    names = {"check", "load", "watch", "Report", "Finding", "Parameter", "Node", "Pass", "BadStep"}
    assert set(gradviz.__all__) == names
    assert set(dir(gradviz)) == names | {"load_ipython_extension", "unload_ipython_extension"}
    assert {getattr(gradviz, name).__name__ for name in names} == names


@pytest.mark.parametrize("name", MEMBERS)
def test_an_object_has_only_its_public_members(used, name):
    inherited = dir(Exception) if isinstance(used[name], Exception) else ()
    public = {member for member in dir(used[name]) if not member.startswith("_") and member not in inherited}
    assert public == set(MEMBERS[name].split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_has_only_its_public_arguments(name):
    parameters = inspect.signature(getattr(gradviz, name)).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == SIGNATURES[name]
