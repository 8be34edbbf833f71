import atexit
import linecache
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A fresh IPython in this process, working in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython puts its own there
    getattr(linecache, "_ipython_cache", {}).clear()  # IPython 7's shells share their cells
    InteractiveShell.clear_instance()
    yield InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}), colors="nocolor")
    InteractiveShell.instance().extension_manager.unload_extension("gradviz")
    atexit.unregister(InteractiveShell.instance().atexit_operations)  # in IPython 7 each one collects all garbage
    InteractiveShell.clear_instance()
