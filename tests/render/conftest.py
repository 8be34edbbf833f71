import functools

import pytest
from render import models

import gradviz


@pytest.fixture(scope="session")
def checked():
    """The report on one of the models, by name. Older ones cannot rerun, so tests that toggle make their own."""
    return functools.cache(lambda name: gradviz.check(getattr(models, name)()))
