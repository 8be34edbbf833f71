"""Places a scene. Graphviz runs in a child process, where a crash or a hang cannot take the kernel along."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from gradviz.render.flow import Tone
from gradviz.render.scene import CARD_HEIGHT, Scene

COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("layout_child.py")))
TIMEOUT = 10.0
MARGIN = 16
_GAP = 24
_MOST_ROUTED = 400  # wires; routing more around the boxes takes seconds

Point = tuple[float, float]


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True, slots=True)
class Layout:
    width: float
    height: float
    rects: dict[str, Rect]  # of cards and frames
    curves: list[list[Point]]  # for each wire: a start, three points for each cubic piece, and the arrow's tip
    problem: str | None = None


def lay_out(scene: Scene) -> Layout:
    """Never fails: without Graphviz the cards stand in one column, and `problem` says why."""
    if len(scene.cards) <= 1 and not scene.frames:
        return _column(scene, None)
    if len(scene.wires) > _MOST_ROUTED:
        return _column(scene, f"{len(scene.wires)} connections are too many to route, so the boxes are in one column.")
    try:
        return _read(scene, json.loads(_run(COMMAND, _describe(scene))))
    except subprocess.TimeoutExpired:
        problem = f"took over {TIMEOUT:g} s"
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip().splitlines()
        problem = f"failed ({said[-1][:200] if said else f'exit status {error.returncode}'})"
    except (OSError, ValueError, LookupError) as error:
        problem = f"failed ({type(error).__name__})"
    return _column(scene, f"The Graphviz layout {problem}, so the boxes are in one column.")


@lru_cache(maxsize=32)
def _run(command: tuple[str, ...], dot: str) -> bytes:
    return subprocess.run(command, input=dot.encode(), capture_output=True, timeout=TIMEOUT, check=True).stdout


def _describe(scene: Scene) -> str:
    """DOT with sizes and no text, so that neither fonts nor a user's names can change or break the layout."""
    names = {card.key: f"n{at}" for at, card in enumerate(scene.cards)}
    content: dict[str | None, list[str]] = {None: [], **{frame.key: [] for frame in scene.frames}}
    for card in scene.cards:
        content[card.frame].append(f"{names[card.key]} [width={card.width / 72:.4f}];")
    for at, frame in reversed(list(enumerate(scene.frames))):
        size = f'FIXEDSIZE="TRUE" WIDTH="{frame.heading_width}" HEIGHT="10"'
        heading = f'label=<<TABLE BORDER="0" {size}><TR><TD></TD></TR></TABLE>>; margin=10;'
        content[frame.frame].append(f"subgraph cluster{at} {{ {heading} {' '.join(content[frame.key])} }}")
    wires = [
        f"{names[wire.source]} -> {names[wire.target]} [id={at}, weight={1 if wire.tone is Tone.IDLE else 4}];"
        for at, wire in enumerate(scene.wires)
    ]
    return "\n".join(
        [
            f"digraph {{ newrank=true; nodesep=0.3; ranksep={_GAP / 72:.4f}; nslimit=8; mclimit=0.5;",
            f'node [shape=box, fixedsize=true, label="", height={CARD_HEIGHT / 72:.4f}]; edge [arrowsize=0.6];',
            *content[None],
            *wires,
            "}",
        ]
    )


def _read(scene: Scene, graph: dict[str, Any]) -> Layout:
    left, bottom, right, top = map(float, graph["bb"].split(","))

    def point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return round(float(x) - left + MARGIN, 1), round(top - float(y) + MARGIN, 1)

    placed = {thing["name"]: thing for thing in graph["objects"]}
    rects = {}
    for at, card in enumerate(scene.cards):
        x, y = point(placed[f"n{at}"]["pos"])
        rects[card.key] = Rect(round(x - card.width / 2), round(y - CARD_HEIGHT / 2), card.width, CARD_HEIGHT)
    for at, frame in enumerate(scene.frames):
        x0, y0, x1, y1 = map(float, placed[f"cluster{at}"]["bb"].split(","))
        x, y = point(f"{x0},{y1}")
        rects[frame.key] = Rect(round(x), round(y), round(x1 - x0), round(y1 - y0))
    routes = {int(edge["id"]): edge["pos"].split() for edge in graph.get("edges", ())}
    # Graphviz lists the arrow's tip first.
    curves = [[*map(point, routes[at][1:]), point(routes[at][0])] for at in range(len(scene.wires))]
    return Layout(round(right - left) + 2 * MARGIN, round(top - bottom) + 2 * MARGIN, rects, curves)


def _column(scene: Scene, problem: str | None) -> Layout:
    width = max((card.width for card in scene.cards), default=0)
    step, bulge = CARD_HEIGHT + _GAP, 70
    rects = {card.key: Rect(MARGIN, MARGIN + at * step, width, CARD_HEIGHT) for at, card in enumerate(scene.cards)}
    curves: list[list[Point]] = []
    for wire in scene.wires:
        top, bottom = rects[wire.source].y, rects[wire.target].y
        if bottom - top == step:
            x = MARGIN + width / 2
            curves.append([(x, top + CARD_HEIGHT)] * 2 + [(x, bottom - 7)] * 2 + [(x, bottom)])
        else:
            x, start, end = MARGIN + width, top + CARD_HEIGHT / 2, bottom + CARD_HEIGHT / 2
            curves.append([(x, start), (x + bulge, start), (x + bulge, end), (x + 7, end), (x, end)])
    return Layout(width + bulge + 2 * MARGIN, max(len(rects) * step - _GAP, 0) + 2 * MARGIN, rects, curves, problem)
