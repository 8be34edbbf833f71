"""What to add to a message about the rows of the batch, and about a layer whose line is not known."""

from __future__ import annotations

from collections.abc import Sequence

from gradviz.diagnose.advice.words import agree
from gradviz.listing import first_few
from gradviz.trace.model import Scope
from gradviz.trace.stats import Stats

_MOST_BATCHES = 3
_TO_SEE_THE_LINE = "To see its line, build the model inside the check, or after `%load_ext gradviz`."


def with_rows(message: str, bad: Stats, batches: Sequence[str]) -> str:
    """Add the bad rows, and how to get the first of them from what the user calls the batch."""
    assert bad.details is not None
    count, rows = bad.details.bad_row_count, [str(row) for row in bad.details.bad_rows]
    if count > len(rows):
        rows.append(f"{count - len(rows):,} more")
    which = f"{'row' if count == 1 else 'rows'} {first_few(rows, len(rows))}"
    sentence = f"In the batch of {bad.shape[0]:,}, {which} {agree(count, 'is')} bad."
    looks = [f"`{name}[{rows[0]}]`" for name in batches]
    return _extended(message, f"{sentence} Look at {first_few(looks, _MOST_BATCHES)}." if looks else sentence)


def of_another_run(message: str) -> str:
    return f"The replay differs from the bad step, so this is not known to be its cause. {message}"


def with_layer(message: str, scope: Scope | None) -> str:
    layer = "the model" if scope is None else f"`{scope.path}`"
    if scope is not None and scope.type_name != scope.name:
        layer += f" ({scope.type_name})"
    return _extended(message, f"The op is in {layer}. {_TO_SEE_THE_LINE}")


def _extended(message: str, sentence: str) -> str:
    """Add a sentence to the prose, ahead of any block of code."""
    prose, gap, code = message.partition("\n\n")
    return f"{prose} {sentence}{gap}{code}"
