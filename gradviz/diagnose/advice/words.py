"""Numbers, names and places, as the findings write them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from gradviz.listing import first_few
from gradviz.trace.model import Node, Tensor, Trace, layer_of
from gradviz.trace.privacy import without_quoted_code
from gradviz.trace.roles import LEAVES
from gradviz.trace.source import expression, short_place
from gradviz.trace.stats import Index, Stats

_LONGEST_EXPRESSION = 60
_LONGEST_EXCEPTION = 300
_LONGEST_CONSEQUENCE = 120  # of an exception that only follows from the finding
_MOST_NAMED = 3


def spell(trace: Trace, word: str, argument: str = "x") -> str:
    """Write code as the framework spells it. Its template takes `{x}`, or two arguments as `{a}` and `{b}`."""
    template = trace.spelling.get(word, f"{word}({{x}})")
    needs_brackets = template.startswith("{x}.") and " " in argument
    first, _, second = argument.rpartition(", ")
    template = template.replace("{a}", first).replace("{b}", second)
    return template.replace("{x}", f"({argument})" if needs_brackets else argument)


def phrase(trace: Trace, key: str, default: str = "") -> str:
    """The backend's own words for this key, or the default where the usual ones fit its framework."""
    return trace.spelling.get(key, default)


def join(*sentences: str) -> str:
    """Put sentences together, leaving out the empty ones."""
    return " ".join(filter(None, sentences))


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def number(value: float | None) -> str:
    """Write a number with three digits, or as "NaN", "Inf" or "none"."""
    if value is None:
        return "none"
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    return f"{value:.3g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def agree(count: int, verb: str) -> str:
    """The verb for a subject of this many things."""
    irregular = {"is": "are", "has": "have", "does": "do"}
    return verb if count == 1 else irregular.get(verb, verb.removesuffix("s"))


def index(position: Index) -> str:
    return f"[{', '.join(map(str, position))}]"


def form(tensor: Tensor) -> str:
    return f"{'×'.join(map(str, tensor.shape)) or 'scalar'} {tensor.dtype}"


def group(names: Sequence[str]) -> tuple[str, int]:
    """A short subject for these parameters, such as their common layer, and how many things it counts as."""
    layers = list(dict.fromkeys(map(layer_of, names)))
    things = layers if len(layers) < len(names) else list(names)
    if len(things) > _MOST_NAMED:
        return plural(len(names), "parameter"), len(names)
    quoted = [f"`{thing}.*`" if thing.isdigit() else f"`{thing}`" for thing in things]
    return first_few(quoted, _MOST_NAMED), len(things)


def says(names: Sequence[str], verb: str) -> str:
    """Write the parameters with a verb that agrees: "`torso` gets", "`w` and `b` get"."""
    subject, count = group(names)
    return f"{subject} {agree(count, verb)}"


def op_name(node: Node) -> str:
    if node.role in LEAVES and node.label:
        return f"`{node.label}`"
    return f"`{node.op}`"


def op_as_typed(node: Node) -> str:
    """The op's name, with what the user typed where that does not contain it."""
    source = node.stack.source
    typed = expression(source) if source is not None and source._span else ""  # the whole line is shown anyway
    if source is node.stack.caller and node.stack.is_under_trainer:
        typed = ""
    if node.scope is not None and any(frame._function == "__call__" for frame in node.stack.library_frames):
        return f"`{node.op}` (in `{node.scope.name}`)"
    if not typed or re.search(rf"\b{re.escape(node.op.lower().strip('.()'))}\b", typed.lower()):
        return f"`{node.op}`"
    typed = typed if len(typed) <= _LONGEST_EXPRESSION else typed[: _LONGEST_EXPRESSION - 1] + "…"
    return f"`{node.op}` (in `{typed.replace('`', '')}`)"


def place(node: Node) -> str:
    source = node.stack.source
    return f" at {short_place(source)}" if source is not None else ""


def count_of(stats: Stats, count: int, what: str, state: str, first: Index | None) -> str:
    """Count elements in some state: "3 of 64 inputs are exactly 0, first at [2, 7]"."""
    examined = stats.details.examined if stats.details else stats.size
    if stats.size == 1:
        return f"the {what} is {state}"
    where = f", first at {index(first)}" if first is not None and count < examined else ""
    return f"{count:,} of {examined:,} {what}s {agree(count, 'is')} {state}{where}"


def bad_elements(stats: Stats, what: str) -> str:
    """Count the elements that are NaN or Inf."""
    details = stats.details
    if details is None or not details.nans + details.infs:
        return f"some {what}s are {bad_word(stats)}"
    state = "NaN or Inf" if details.nans and details.infs else bad_word(stats)
    return count_of(stats, details.nans + details.infs, what, state, details.first_bad)


def bad_word(stats: Stats | None) -> str:
    return "Inf" if stats is not None and not stats.has_nan else "NaN"


def value_range(stats: Stats | None) -> str | None:
    details = stats.details if stats is not None else None
    if details is None or details.minimum is None or details.maximum is None:
        return None
    low, high = number(details.minimum), number(details.maximum)
    if low != high:
        return f"{low} to {high}"
    return low if stats is not None and stats.size == 1 else f"all {low}"


def exception_name(exception: str) -> str:
    return exception.partition(":")[0]


def gist(trace: Trace, exception: str, longest: int = _LONGEST_EXCEPTION) -> str:
    """An exception's first words, without the framework's boilerplate, as the end of a sentence."""
    text = without_quoted_code(exception, keep_places=False)
    for pattern in trace.conventions.boilerplate:
        text = re.sub(pattern, "", text)
    text = " ".join(text.replace("`", "'").split()).removesuffix(":")  # of an exception without a message
    if len(text) > longest:
        text = text[: longest - 1] + "…"
    return text if text.endswith((".", "…", "?")) else text + "."


def consequence(trace: Trace, exception: str | None) -> str:
    """A sentence on the exception that a missing gradient caused, or nothing if there was none."""
    if exception is None:
        return ""
    return f"That is why the code raises {gist(trace, exception, _LONGEST_CONSEQUENCE)}"
