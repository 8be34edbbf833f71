import pytensor
import pytest


@pytest.fixture(autouse=True)
def no_compiler():
    """The default rewrites, run in Python: Numba would take seconds for each function."""
    with pytensor.config.change_flags(cxx="", mode=pytensor.Mode("vm", "fast_run").excluding("fusion", "inplace")):
        yield
