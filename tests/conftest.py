"""Settings that must be in place before a framework, IPython or Jupyter is first imported."""

import os
import tempfile

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The tests assert what happens on a CPU, and the workers would fight over a GPU's memory.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
os.environ["KERAS_BACKEND"] = "tensorflow"

# The test device changes its whole process, so its tests run only when their folder is named.
collect_ignore = ["casebook", "device"]


def pytest_configure(config: pytest.Config) -> None:
    # Keeps the developer's start-up files out of the tests, and the tests out of the developer's history.
    profile = tempfile.TemporaryDirectory(prefix="gradviz-ipython-", ignore_cleanup_errors=True)
    config.add_cleanup(profile.cleanup)
    os.environ["IPYTHONDIR"] = profile.name


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home folder with a telling name, which is also the working folder."""
    home = tmp_path / "Ada Lovelace"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    return home
