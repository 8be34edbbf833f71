"""The tests that need an accelerator. `pytest tests/device` runs them, and a plain `pytest` leaves them out."""

import pytest
from support.device import meters


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    meters.capacity = meters.refuses_float64 = 0
