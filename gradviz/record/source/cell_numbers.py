"""The number of each cell, by the file name that IPython compiled it under."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

CELL_MAGIC = "get_ipython().run_cell_magic("


def cell_numbers(shell: Any) -> Mapping[str, int]:
    """Give the table behind IPython's own "Cell In[7]", which has no public way to be listed."""
    numbers: dict[str, int] | None = getattr(getattr(shell, "compile", None), "_filename_map", None)
    if numbers is not None:
        return numbers
    if getattr(shell, "history_manager", None) is None:
        return {}
    return _from_history(shell, len(shell.history_manager.input_hist_raw), len(_compiled()))


def _compiled() -> dict[str, tuple[int, float, list[str], str]]:
    """Give all that IPython 7 has compiled: the size, time and lines of each, by its file name."""
    return getattr(linecache, "_ipython_cache", {})


@lru_cache(maxsize=1)
def _from_history(shell: Any, *sizes: int) -> dict[str, int]:
    """Work the table out for IPython 7, which keeps none. Remove this when Colab has IPython 8.

    Each kernel names its files in its own way, so the compiled text is looked up in the history. `sizes` only tell the
    cache that more has run.
    """
    history = shell.history_manager
    runs_of = defaultdict(list)
    for number, python in enumerate(history.input_hist_parsed[1:], 1):
        runs_of[python.rstrip("\n")].append(number)
    numbers: dict[str, int] = {}
    latest, is_magic = 0, False
    for filename, (_, _, lines, _) in sorted(_compiled().items(), key=lambda item: item[1][1]):
        python = "".join(lines)
        if runs := runs_of.get(python.rstrip("\n")):
            # Of equal cells the last, unless the name tells them apart.
            named = [n for n in runs if shell.compile.get_code_name(history.input_hist_raw[n], python, n) == filename]
            numbers[filename] = latest = (named or runs)[-1]
            is_magic = python.startswith(CELL_MAGIC)
        else:  # outside the history: the body of a cell magic such as `%%capture`, or else a silent run
            numbers[filename] = latest if is_magic else latest + 1
    return numbers
