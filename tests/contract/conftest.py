import importlib
import sys
from pathlib import Path

import pytest
from contract.programs import Words

FRAMEWORKS = sorted(path.stem.removesuffix("_dialect") for path in Path(__file__).parent.glob("*_dialect.py"))


def pytest_generate_tests(metafunc):
    """Run each test in every dialect, or, in `pytest tests/device tests/contract`, on the test device alone."""
    if "dialect" in metafunc.fixturenames:
        modules = {name: f"contract.{name}_dialect" for name in FRAMEWORKS}
        if "support.device" in sys.modules:
            modules = {"device": "device.torch_dialect"}
        metafunc.parametrize("dialect", modules.values(), ids=modules, indirect=True, scope="session")


@pytest.fixture(scope="session")
def dialect(request):
    return importlib.import_module(request.param)


@pytest.fixture(scope="session")
def w(dialect):
    return Words(dialect)


@pytest.fixture
def framework(dialect):
    return dialect.__name__.rpartition(".")[2].removesuffix("_dialect")


@pytest.fixture
def known_to_fail(framework, request):
    """`known_to_fail(jax="why")` marks a promise that a backend does not keep. Once it does, the mark must go."""

    def mark(**reasons):
        if framework in reasons:
            request.applymarker(pytest.mark.xfail(strict=True, reason=reasons[framework]))

    return mark
