"""Write a sheet, with all that is inside it, as one HTML page that needs no network.

Each distinct sheet is laid out once, with its boxes closed. When a box opens, the page's script only
has to move the others aside, keeping the order of the columns and the straight wires found here.
"""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from importlib import resources
from typing import Any

from cospan.draw import placing, routing, style, svg
from cospan.draw.cells import Cell, Setting, stroked, title
from cospan.draw.folding import folded
from cospan.draw.fonts import text_width
from cospan.draw.layout import arrange, region_colours
from cospan.draw.marks import Path
from cospan.draw.sheet import Box, Sheet, Wire
from cospan.draw.view import Budget, Depth, Opener, shared_out

_Json = dict[str, Any]
_MOST_OPENED = 200


@dataclass(frozen=True, slots=True)
class Values:
    """What a run put on the wires."""

    wires: Mapping[str, Sequence[Mapping[str, object]]] = field(default_factory=dict)
    """Statistics by the wire's path: the keys of the boxes around it, then its own."""
    first_nan: str | None = None
    """The path of the first box that gave a NaN without being given one."""


class _Book:
    """The distinct sheets under a root, outermost first, for as long as the budget lasts."""

    def __init__(self, root: Sheet, fold: bool, opener: Opener, budget: Budget) -> None:
        self.sheets: list[tuple[Sheet, list[Wire] | None]] = []
        self.children: dict[int, int] = {}
        numbers: dict[tuple[int, tuple[str, ...]], tuple[int, Sheet]] = {}

        def prepare(sheet: Sheet, around: Box | None) -> Sheet | None:
            if fold:
                sheet = folded(sheet, opener.marks(sheet, opener.asked), around is not None)
            return budget.fit(sheet, around)

        self.sheets.append((prepare(root, None) or root, None))
        pending = deque([self.sheets[0][0]])
        while pending:
            sheet = pending.popleft()
            for box in sheet.boxes:
                if box.body is None or budget.boxes <= 0:
                    continue
                body, outside = box.body(), [sheet.wires[wire] for wire in box.inputs + box.outputs]
                key = id(body), tuple(wire.type for wire in outside)
                if key not in numbers and (inner := prepare(body, box)):
                    numbers[key] = len(self.sheets), body
                    self.sheets.append((inner, outside))
                    pending.append(inner)
                if key in numbers:
                    self.children[id(box)] = numbers[key][0]


def _wire(wire: Wire, setting: Setting) -> _Json:
    strokes = [mark for mark in stroked(Path((0, 0), (), None), wire) if isinstance(mark, Path)]
    return {
        "type": wire.type,
        "name": wire.name,
        "key": wire.key,
        "region": setting.regions.get(wire.party or ""),
        "strokes": [[mark.stroke, mark.weight, " ".join(map(str, mark.dash))] for mark in strokes],
    }


def _cell(cell: Cell, group: int, offset: float, book: _Book) -> _Json:
    body, box = cell.body, cell.box
    data: _Json = {
        "group": group,
        "offset": offset,
        "reach": [cell.top, cell.bottom],
        "length": [body.length, body.full_length],
        "ends": [body.entry, body.exit],
        "under": svg.elements(body.region(cell)),
        "marks": svg.elements(body.marks(cell)),
    }
    if box is not None:
        data["box"] = {
            "name": box.name,
            "title": title(box),
            "titleWidth": text_width(title(box), style.NAME_SIZE),
            "key": box.key,
            "sheet": book.children.get(id(box)),
            "loops": box.loops,
            "failure": box.failure,
            "details": box.details(),
            "words": " ".join([title(box), box.caption, *box.aliases]).lower(),
            "inputs": box.inputs,
            "outputs": box.outputs,
        }
    return data


def _sheet(
    sheet: Sheet, outside: list[Wire] | None, setting: Setting, book: _Book
) -> tuple[_Json, list[Cell]]:
    grid = arrange(sheet, outside, setting, float("inf"), 0)
    curve = routing.curves(grid)
    groups = placing.downward(placing.chains(grid, level_only=True))
    where = {cell: (index, offset) for index, group in enumerate(groups) for cell, offset in group.cells}
    cells = [cell for column in grid for cell in column]
    number = {cell: index for index, cell in enumerate(cells)}
    in_port = {link: port for cell in cells for port, link in enumerate(cell.ins)}
    links = [
        {
            "wire": link.wire,
            "from": [number[cell], port, link.start],
            "to": [number[link.target], in_port[link], link.end],
            "curve": curve[link],
        }
        for cell in cells
        for port, link in enumerate(cell.outs)
    ]
    data = {
        "cells": [_cell(cell, *where[cell], book) for cell in cells],
        "columns": [[number[cell] for cell in column] for column in grid],
        "groups": [group.y for group in groups],
        "links": links,
        "wires": [_wire(wire, setting) for wire in sheet.wires],
        "inputs": sheet.inputs,
        "outputs": sheet.outputs,
    }
    return data, cells


def _opened(cells: list[list[Cell]], book: _Book, opener: Opener, depth: Depth) -> list[str]:
    """The boxes that start open, each as the numbers of the cells that lead to it."""
    paths: list[str] = []
    pending = deque([(0, "", depth, opener.asked)])
    while pending and len(paths) < _MOST_OPENED:
        sheet, path, depth, wanted = pending.popleft()
        for index, cell in enumerate(cells[sheet]):
            box = cell.box
            if box and id(box) in book.children and opener.opens(box, depth, wanted):
                paths.append(f"{path}{index}/")
                deeper = depth.inside(box)
                pending.append((book.children[id(box)], paths[-1], deeper, opener.inside(box, wanted)))
    return paths[:_MOST_OPENED]


def to_html(
    roots: Sequence[Sheet],
    captions: Sequence[str],
    depth: int,
    expand: Sequence[str],
    fold: bool,
    values: Values,
    budget: Budget,
) -> str:
    """The page. Several sheets become open frames, one above the other, each under its caption."""
    root = roots[0] if len(roots) == 1 else _stacked(roots, captions)
    opener = Opener(expand)
    opener.refuse_unknown(root)
    book = _Book(root, fold, opener, budget)
    setting = Setting(regions=region_colours([sheet for sheet, _ in book.sheets]))
    sheets, cells = zip(*(_sheet(sheet, outside, setting, book) for sheet, outside in book.sheets))
    data = {
        "sheets": sheets,
        "opened": _opened(list(cells), book, opener, shared_out(depth, root)),
        "regions": setting.regions,
        "values": values.wires,
        "firstNan": values.first_nan,
    }
    # With no `<` in the data, no name can close its script element.
    text = json.dumps(_rounded(data), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    files = resources.files(__package__)
    before, after = (files / "explorer.html").read_text("utf-8").split("<!-- scripts -->")
    script = (files / "explorer.js").read_text("utf-8")
    return (
        f"{before.replace('data-text-style', svg.TEXT_STYLE)}"
        f'<script type="application/json" id="data">{text}</script>\n<script>\n{script}</script>{after}'
    )


def _stacked(roots: Sequence[Sheet], captions: Sequence[str]) -> Sheet:
    whole = Sheet()
    for root, caption in zip(roots, captions):
        inputs = tuple(whole.add_wire(root.wires[wire]) for wire in root.inputs)
        outputs = tuple(whole.add_wire(root.wires[wire]) for wire in root.outputs)
        whole.boxes.append(Box(caption, inputs, outputs, "control", body=root.itself, transparent=True))
        whole.inputs += inputs
        whole.outputs += outputs
    return whole


def _rounded(data: object) -> object:
    if isinstance(data, float):
        return round(data, 2) + 0.0
    if isinstance(data, Mapping):
        return {key: _rounded(value) for key, value in data.items()}
    return [_rounded(item) for item in data] if isinstance(data, list | tuple) else data


def embedded(html: str) -> str:
    """The page in a frame of its own, so that it and a notebook cannot disturb each other."""
    look = "width:100%;height:520px;border:1px solid #c5cbd8;border-radius:8px"
    attributes = f'title="Diagram explorer" sandbox="allow-scripts" style="{look}"'
    return f'<iframe {attributes} srcdoc="{escape(html)}"></iframe>'
