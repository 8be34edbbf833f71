"""A watched run over its sampled steps: the loss as a line, above heat maps of each layer's gradient and change."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from gradviz.diagnose.advice.words import number
from gradviz.render import svg
from gradviz.render.words import cells, fit
from gradviz.trace.model import History

ABOUT = "Gradient norms by layer and step, with the loss and each layer's change"
WIDTH = 760
_EDGE = 18
_HEADING = 34
_ROW = 13
_LOSS_HEIGHT = 64
_MOST_ROWS = 24
_MOST_COLUMNS = 96
_NAME_CELLS, _TYPE_CELLS = 38, 16
_CELL = 6.7
_LOG_SCALE_FROM = 10  # the largest loss over the smallest
# The attributes that colour a cell. One hue from faint to full reads in grey, to the colour-blind and in either theme.
_RAMP = tuple(f'class="gv-heat" stroke-opacity="{share}"' for share in (0.12, 0.21, 0.32, 0.44, 0.57, 0.7, 0.85, 1))
_ZERO, _NONFINITE = 'stroke="#e8c24a"', 'stroke="#c2368f"'

Series = Sequence[float | None]  # a value for each sample, or for each column
Row = tuple[str, Series]


@dataclass(frozen=True, slots=True)
class _Grid:
    """The columns that the three plots share."""

    columns: Sequence[range]  # the samples in each
    left: int
    right: float

    @property
    def pitch(self) -> float:
        return (self.right - self.left) / len(self.columns)

    def x(self, column: float) -> int:
        return round(self.left + column * self.pitch)

    def gather(self, values: Series) -> Series:
        """Give each column the largest of its samples' values."""
        return [_worst(values[column.start : column.stop]) for column in self.columns]


def history_svg(history: History) -> str:
    """Draw the history as a self-contained SVG document."""
    parts, height = draw_history(history, 0, WIDTH)
    return svg.document(ABOUT, WIDTH, height, parts)


def draw_history(history: History, top: float, width: float) -> tuple[list[str], float]:
    """Draw whichever of the three plots have values. Give their elements, and the y at which they end."""
    if not history.steps or not history.norms:
        return [svg.text(_EDGE, top + 28, "No step has been sampled yet.", "gv-prose gv-faint")], top + 46
    norms, changes = _rows(history, history.norms), _rows(history, history.changes)
    names = ("-1.23e+100", *(name for name, _ in norms))
    grid = _Grid(_columns(history.steps), _EDGE + 8 + round(_CELL * max(map(cells, names))), width - _EDGE)
    parts: list[str] = []
    if any(loss is not None for loss in history.losses):
        parts += _loss_plot(history.losses, grid, top)
        top += _HEADING + _LOSS_HEIGHT + 4
    for title, rows in (("Gradient norm by layer and step", norms), ("Relative change of the weights", changes)):
        if any(value is not None for _, values in rows for value in values):
            parts += _heat_map(title, [(name, grid.gather(values)) for name, values in rows], grid, top)
            top += _HEADING + len(rows) * _ROW
    parts += [svg.text(_EDGE, top + 14, "step", "gv-detail"), *_ticks(history.steps, grid, top + 14)]
    return parts, top + 28


def _loss_plot(losses: Series, grid: _Grid, top: float) -> list[str]:
    """Draw the loss as a line between its extremes, and a column in which it is NaN or Inf as a bar."""
    known = [(at, loss) for at, loss in enumerate(grid.gather(losses)) if loss is not None]
    finite = {at: loss for at, loss in known if math.isfinite(loss)}
    low, high = min(finite.values(), default=0.0), max(finite.values(), default=0.0)
    is_log = 0 < low < high / _LOG_SCALE_FROM
    scale = math.log if is_log else lambda loss: loss / 2  # halved, so that no difference overflows
    span = scale(high) - scale(low)
    last = next(loss for loss in reversed(losses) if loss is not None)
    parts = [svg.text(_EDGE, top + 24, f"Loss: {number(last)}", "gv-headline")]
    if is_log:
        parts.append(svg.text(grid.right - 48, top + 24, "log scale", "gv-key"))
    top, bottom = top + _HEADING, top + _HEADING + _LOSS_HEIGHT
    parts.append(
        f'<path class="gv-rule" d="M{grid.left} {top:g}H{grid.right:g}M{grid.left} {bottom:g}H{grid.right:g}"/>'
    )
    if bars := "".join(f"M{grid.x(at + 0.5)} {top:g}V{bottom:g}" for at, _ in known if at not in finite):
        parts.append(f'<path {_NONFINITE} stroke-width="3" d="{bars}"/>')
    if finite:
        shares = {at: (scale(loss) - scale(low)) / span if span else 0.5 for at, loss in finite.items()}
        points = [f"{grid.x(at + 0.5)} {bottom - share * _LOSS_HEIGHT:.1f}" for at, share in shares.items()]
        line = f'<path class="gv-line" stroke-linejoin="round" d="M{"L".join(points)}"/>'
        dot = f'<circle class="gv-cell" transform="translate({points[-1]})" r="3"/>'
        parts.append(f'<g class="gv-flowing">{line}{dot}</g>')
    if span:
        for y, loss in ((top + 8, high), (bottom, low)):
            parts.append(svg.text(round(grid.left - 8 - _CELL * len(number(loss))), y, number(loss), "gv-detail"))
    return parts


def _heat_map(title: str, rows: Sequence[Row], grid: _Grid, top: float) -> list[str]:
    """Draw rows of cells under a heading with their key. Neighbours of one colour are one stroke, to keep it small."""
    low, high = _decades(rows)
    parts = [svg.text(_EDGE, top + 24, title, "gv-headline"), *_key(grid.right, top + 24, low, high)]
    strokes: dict[str, list[str]] = defaultdict(list)
    for at, (name, values) in enumerate(rows):
        y = top + _HEADING + (at + 0.5) * _ROW - 0.5
        parts.append(svg.text(_EDGE, y + 4, name, "gv-detail"))
        start = 0
        for colour, run in groupby(_colour(value, low, high) for value in values):
            stop = start + len(list(run))
            strokes[colour].append(f"M{grid.x(start)} {y:g}H{grid.x(stop)}")
            start = stop
    return parts + [_strokes(colour, "".join(each)) for colour, each in strokes.items() if colour]


def _strokes(colour: str, path: str) -> str:
    return f'<path {colour} stroke-width="{_ROW - 1}" d="{path}"/>'


def _rows(history: History, values: Mapping[str, Series]) -> list[Row]:
    """Give each row's name and values. If there are too many layers, neighbours share a row."""
    layers = list(history.norms)
    size = math.ceil(len(layers) / _MOST_ROWS)
    rows: list[Row] = []
    for group in (layers[start : start + size] for start in range(0, len(layers), size)):
        kind = history.types.get(group[0])
        after = (f" {fit(kind, _TYPE_CELLS)}" if kind else "") + (f" +{len(group) - 1}" if len(group) > 1 else "")
        room = _NAME_CELLS - cells(after)
        series = [values[layer] for layer in group if layer in values]
        merged = series[0] if len(series) == 1 else [_worst(each) for each in zip(*series, strict=True)]
        rows.append((fit(group[0], room, tail=2 * room // 3) + after, merged))
    return rows


def _columns(steps: Sequence[int]) -> list[range]:
    """Share out the samples among the columns. The last has one of its own, since it may be the bad step."""
    if len(steps) <= _MOST_COLUMNS:
        return [range(sample, sample + 1) for sample in range(len(steps))]
    span = (steps[-1] - steps[0]) / (_MOST_COLUMNS - 1)
    starts = [min(bisect_left(steps, steps[0] + at * span), len(steps) - 2) for at in range(_MOST_COLUMNS - 1)]
    ends = [*starts[1:], len(steps) - 1]
    columns = [range(start, max(end, start + 1)) for start, end in zip(starts, ends, strict=True)]
    return [*columns, range(len(steps) - 1, len(steps))]


def _worst(norms: Sequence[float | None]) -> float | None:
    return max((math.inf if math.isnan(norm) else norm for norm in norms if norm is not None), default=None)


def _decades(rows: Sequence[Row]) -> tuple[int, int]:
    powers = [math.log10(norm) for _, norms in rows for norm in norms if norm and math.isfinite(norm)] or [0.0]
    low = math.floor(min(powers))
    return low, max(math.ceil(max(powers)), low + 1)


def _colour(norm: float | None, low: int, high: int) -> str:
    if norm is None:
        return ""
    if norm == 0 or not math.isfinite(norm):
        return _NONFINITE if norm else _ZERO
    return _RAMP[min(int((math.log10(norm) - low) / (high - low) * len(_RAMP)), len(_RAMP) - 1)]


def _ticks(steps: Sequence[int], grid: _Grid, y: float) -> list[str]:
    """Label the columns with their steps: from the last backwards, as many as have room."""
    room = _CELL * len(f"{steps[-1]:,}")
    ticks = []
    for at in range(len(grid.columns) - 1, -1, -math.ceil((room + 40) / grid.pitch)):
        label = f"{steps[grid.columns[at][0]]:,}"
        x = min(grid.x(at + 0.5) - _CELL * len(label) / 2, grid.right - _CELL * len(label))
        ticks.append(svg.text(round(x), y, label, "gv-detail"))
    return ticks


def _key(right: float, y: float, low: int, high: int) -> list[str]:
    """Explain a heat map's colours, in a line that ends at `right`."""

    def swatch(x: float, colour: str) -> str:
        return _strokes(colour, f"M{x:g} {y - 4:g}h14")

    first, last = (number(10.0 ** min(max(power, -300), 300)) for power in (low, high))
    end = right - 240
    start = end - 14 * len(_RAMP)
    return [
        svg.text(start - 6 - round(_CELL * len(first)), y, first, "gv-key"),
        *(swatch(start + 14 * at, colour) for at, colour in enumerate(_RAMP)),
        svg.text(end + 6, y, last, "gv-key"),
        swatch(end + 60, _ZERO),
        svg.text(end + 79, y, "zero or none", "gv-key"),
        swatch(end + 163, _NONFINITE),
        svg.text(end + 182, y, "NaN or Inf", "gv-key"),
    ]
