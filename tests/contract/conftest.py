import importlib
from pathlib import Path

import pytest
from contract.programs import Words

FRAMEWORKS = sorted(path.stem.removesuffix("_dialect") for path in Path(__file__).parent.glob("*_dialect.py"))


@pytest.fixture(scope="session", params=FRAMEWORKS)
def dialect(request):
    return importlib.import_module(f"contract.{request.param}_dialect")


@pytest.fixture(scope="session")
def w(dialect):
    return Words(dialect)
