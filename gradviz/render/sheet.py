"""The self-contained SVG document: verdict, graph, findings and legend."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from html import escape

from gradviz.diagnose.results import Finding, Severity
from gradviz.render import summary, svg
from gradviz.render.assets import picture_style
from gradviz.render.history import draw_history
from gradviz.render.scene import Mark, Scene
from gradviz.render.stage import legend
from gradviz.render.viewer import Viewer
from gradviz.render.words import cells, count, fit, inline, prose

_PANEL = 400
_LEAST_GRAPH = 460
_EDGE = 18
_CODE_CELL = 7.0
_MOST_FINDINGS = 8
_MOST_LINES = 16  # of one paragraph
_STATUS_SIGNS = {"ok": "M-6 0L-2 4.5L6-5", "error": "M-5-5L5 5M5-5L-5 5", "warning": svg.SIGNS[Mark.SUSPECT]}


class _Column:
    """Text set from the top down. SVG does not wrap, so lines are broken here, by a generous guess of their width."""

    def __init__(self, x: float, y: float, width: float) -> None:
        self.x, self.y, self.width = x, y, width
        self.parts: list[str] = []

    def paragraph(self, pieces: Sequence[str], style: str = "gv-prose", size: float = 13, indent: float = 0) -> None:
        for line in _wrap(pieces, (self.width - indent) / size)[:_MOST_LINES]:
            self.y += round(size * 1.42)
            self._line(self.x + indent, style, [("gv-code" * is_code, words) for is_code, words in line])
        self.y += 6

    def code(self, rows: Sequence[tuple[str, Sequence[str], bool]]) -> None:
        """Rows of a gutter, the text before, inside and after the underline, and whether the row stands out."""
        gutter = max(len(row[0]) for row in rows)
        room = int((self.width - 16) / _CODE_CELL) - gutter
        top, first = self.y + 4, len(self.parts)
        self.y += 6
        for label, pieces, is_own in rows:
            lines = _break_code(pieces, room)[:5] if is_own or not gutter else [[fit(pieces[0], room), "", ""]]
            for at, line in enumerate(lines):
                self.y += 17
                if is_own:
                    self.parts.append(self._band("gv-own-line", self.y - 12.5, 17))
                spans = [
                    ("gv-faint", ("" if at else label).rjust(gutter)),
                    *zip(("", "gv-mark", ""), line, strict=True),
                ]
                self._line(self.x + 8, "gv-listing" + " gv-faint" * bool(gutter and not is_own), spans)
        self.y += 10
        self.parts.insert(first, self._band("gv-slab", top, self.y - top))
        self.y += 4

    def _band(self, style: str, y: float, height: float) -> str:
        return f'<rect class="{style}" x="{self.x:g}" y="{y:g}" width="{self.width:g}" height="{height:g}" rx="4"/>'

    def _line(self, x: float, style: str, spans: Iterable[tuple[str, str]]) -> None:
        inner = "".join(f'<tspan class="{kind}">{escape(words)}</tspan>' for kind, words in spans if words)
        self.parts.append(f'<text class="{style}" x="{x:g}" y="{self.y:g}" xml:space="preserve">{inner}</text>')


def sheet(viewer: Viewer, dark: bool = False, notes: Sequence[str] = ()) -> str:
    """The picture as the viewer has it. `notes` stand under the verdict."""
    scene, layout = viewer.picture()
    diagnosis, flow = viewer.diagnosis, viewer.flow
    graph = max(layout.width, _LEAST_GRAPH + (0 if diagnosis.findings else _PANEL))
    width = graph + (_PANEL if diagnosis.findings else 0)

    head = _Column(_EDGE + 22, 8, width - 2 * _EDGE - 22)
    head.parts.append(
        svg.sign(_EDGE + 6, 24, _STATUS_SIGNS[summary.status(flow)], f"gv-status gv-{summary.status(flow)}")
    )
    head.paragraph(inline(diagnosis.verdict, 40), "gv-verdict", 15.5)
    head.y -= 6
    passes = len(viewer.trace.passes)
    which = f" · pass {flow.pass_index + 1} of {passes}" if passes > 1 and flow.pass_index is not None else ""
    head.paragraph([summary.facts(flow) + which], "gv-prose gv-faint")
    unchecked = [f"Not checked: {sentence}" for sentence in diagnosis.unchecked[:5]]
    if len(diagnosis.unchecked) > 5:
        unchecked.append(f"Not checked: {len(diagnosis.unchecked) - 5} more.")
    for sentence in (*notes, *unchecked, *filter(None, [layout.problem])):
        head.y -= 6
        head.paragraph(inline(sentence))
    top = head.y + 6

    panel = _Column(graph + _EDGE, top + 6, _PANEL - 2 * _EDGE)
    for index, finding in enumerate(diagnosis.findings[:_MOST_FINDINGS]):
        is_fault = finding.severity is not Severity.INFO
        _finding(panel, index, finding, in_full=index == viewer.lit or (index < 3 and (is_fault or diagnosis.ok)))
    if (more := len(diagnosis.findings) - _MOST_FINDINGS) > 0:
        panel.paragraph([f"and {count(more, 'more finding')}"], "gv-prose gv-faint")
    bottom = max(top + layout.height + 8, panel.y + 6)
    key, height = _legend(scene, bottom + 18, width)
    rules = f"M0 {top:g}H{width:g}M0 {bottom:g}H{width:g}" + f"M{graph:g} {top:g}V{bottom:g}" * (width > graph)
    run_up: list[str] = []
    if viewer.trace.incident is not None:
        rules += f"M0 {height:g}H{width:g}"
        run_up, height = draw_history(viewer.trace.incident.history, height, width)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{height:g}"'
            f' viewBox="0 0 {width:g} {height:g}" role="img">',
            f"<title>{escape(''.join(inline(diagnosis.verdict, 40)))}</title>",
            f"<style>{picture_style(dark)}</style>",
            f'<rect class="gv-paper" x="0.5" y="0.5" width="{width - 1:g}" height="{height - 1:g}" rx="8"/>',
            f'<path class="gv-rule" d="{rules}"/>',
            *head.parts,
            f'<g transform="translate({(graph - layout.width) // 2:g} {top + 4:g})">{svg.draw(scene, layout)}</g>',
            *panel.parts,
            *key,
            *run_up,
            "</svg>\n",
        ]
    )


def _finding(panel: _Column, index: int, finding: Finding, in_full: bool) -> None:
    panel.parts.append(f'<g class="gv-is-{summary.colour(finding)}">')
    panel.parts.append(svg.badge(panel.x + 9, panel.y + 15, str(index + 1)))
    panel.paragraph(summary.headline(finding), "gv-headline", 14, indent=26)
    if source := summary.snippet(finding.source):
        panel.y -= 6
        panel.paragraph([f"{finding.severity} · {source['place']}"], "gv-prose gv-faint", indent=26)
        if in_full and source["lines"]:
            panel.code([(f"{line['number']}  ", line["pieces"], line["isOwn"]) for line in source["lines"]])
    for label, text in (("", finding.message), ("FIX", finding.fix)) if in_full else ():
        if label and text:
            panel.y += 3
            panel.paragraph([label], "gv-label", 11)
            panel.y -= 5
        for block in prose(text):
            if block.is_code:
                panel.code([("", (line, "", ""), False) for line in block.pieces])
            else:
                panel.paragraph(block.pieces)
    if in_full and finding.parameters:
        names = ", ".join(f"`{fit(name, 44, 30)}`" for name in finding.parameters[:4])
        more = len(finding.parameters) - 4
        panel.paragraph(inline(f"Affects {names}" + f" and {more:,} more" * (more > 0)), "gv-prose gv-faint")
    panel.parts.append("</g>")
    panel.y += 10


def _legend(scene: Scene, y: float, width: float) -> tuple[list[str], float]:
    """Its elements, and where it ends."""
    parts, x = [], float(_EDGE)
    for words, sample in legend(scene):
        if x + 150 > width:
            x, y = _EDGE, y + 24
        parts += [f'<g transform="translate({x:g} {y - 10:g})">{sample}</g>', svg.text(x + 36, y + 4, words, "gv-key")]
        x += 48 + round(12 * _width(words, False))
    return parts, y + 18


def _width(words: str, is_code: bool) -> float:
    """In ems; no less than common sans-serif fonts need."""
    if is_code:
        return 0.58 * cells(words)
    narrow, wide = sum(map(words.count, " ijlft.,:;'()[]!|r")), len(re.findall("[A-Z%@&#<>=+_mw]", words))
    return 0.58 * cells(words) - 0.25 * narrow + 0.2 * wide + 0.2 * sum(map(words.count, "WM@%m"))


def _wrap(pieces: Sequence[str], room: float) -> list[list[tuple[bool, str]]]:
    lines: list[list[tuple[bool, str]]] = [[]]
    used = 0.0
    for at, piece in enumerate(pieces):
        is_code = at % 2 == 1
        for word in re.findall(r"\S+ *| +", piece):
            # Punctuation stays with the code before it; a word longer than a line breaks anywhere.
            clings = len(word.strip()) <= 1 and not word.strip().isalnum() and used < room + 0.5
            for bit in word if _width(word, is_code) > room else [word]:
                if used + _width(bit.rstrip(), is_code) > room and not (clings and bit is word):
                    lines.append([])
                    used = 0.0
                used += _width(bit, is_code)
                if lines[-1] and lines[-1][-1][0] == is_code:
                    bit = lines[-1].pop()[1] + bit
                lines[-1].append((is_code, bit))
    return lines


def _break_code(pieces: Sequence[str], room: int) -> list[list[str]]:
    lines, used = [["", "", ""]], 0
    for at, piece in enumerate(pieces):
        for word in re.findall(r"[^ (]+[ (]*|[ (]+", piece):
            for bit in word if cells(word) > room // 2 else [word]:
                if used + cells(bit.rstrip()) > room:
                    lines.append(["  ", "", ""])
                    used = 2
                lines[-1][at] += bit
                used += cells(bit)
    return lines
