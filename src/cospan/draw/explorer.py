"""Write a sheet, with all that is inside it, as one HTML page that needs no network.

Each distinct sheet is laid out once, with its boxes closed. When a box opens, the page's script only
has to move the others aside, keeping the order of the columns and the straight wires found here.
"""

import json
import re
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from html import escape
from importlib import resources
from itertools import islice
from string import Template
from typing import Any

from cospan.analysis.cost import Cost
from cospan.draw import placing, routing, style, svg
from cospan.draw.cells import Cell, Setting, stroked, title
from cospan.draw.folding import folded
from cospan.draw.fonts import legible, text_width
from cospan.draw.inlining import is_statistic
from cospan.draw.layout import arrange, region_colours
from cospan.draw.marks import Mark, Path, transposed
from cospan.draw.sheet import Box, Facts, Sheet, Wire, amount
from cospan.draw.view import Budget, Depth, Opener, shared_out
from cospan.support.errors import quote
from cospan.types.dims import Size, product, same, substitute, symbols
from cospan.types.tensors import UNKNOWN, TensorType

_Json = dict[str, Any]
_MOST_OPENED = 1000
_MOST_PARAMS = 200
_NOMINAL_SIZE = 64
"""What an unknown dim counts as when boxes are coloured by cost."""
_SCRIPTS = (
    *("tree", "layout", "colours", "paint", "camera", "search"),
    *("heatmap", "panel", "saving", "address", "controls"),
)


@dataclass(frozen=True, slots=True)
class Values:
    """What a run found. A box or a wire is known by the keys of the boxes around it, then its own."""

    tensors: Sequence[Mapping[str, object]]
    wires: Mapping[str, Sequence[tuple[str, int]]]
    """The name of each field, which a lone tensor lacks, and its place in `tensors`."""
    params: Mapping[str, int]
    nan: Mapping[str, str] | None
    """Where the first NaN comes from: a `box` or a `wire`, and the `source` if no box made it."""
    seconds: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class Notes:
    """What a page has that a picture does not."""

    title: str | None = None
    theme: str | None = None
    color: str | None = None
    numbers: Mapping[str, float] = field(default_factory=dict)
    """The user's own, by path."""
    values: Values | None = None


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
        "whole": wire.whole,
        "name": wire.name,
        "key": wire.key,
        "sort": wire.sort,
        "region": setting.regions.get(wire.party or ""),
        "strokes": [[mark.stroke, mark.weight, " ".join(map(str, mark.dash))] for mark in strokes],
    }


@lru_cache(4096)
def _measure(size: Size) -> tuple[str, int | None]:
    """A size to read, as `386 M` or `1.18 M × b*t`, and a number to colour by."""
    text = re.sub(r"(?<!\w)(\d{4,})(\*?)", lambda m: amount(int(m[1])) + " × " * len(m[2]), str(size))
    number = substitute(size, dict.fromkeys(map(str, symbols(size)), _NOMINAL_SIZE))
    return legible(text, 300), number if isinstance(number, int) else None


def _measures(parts: Iterable[Box]) -> _Json:
    """Of some boxes together. Parameters that they share count once."""
    facts = [box.facts() for box in parts if box.facts]
    costs = Counter(each.cost for each in facts)
    work = sum((cost.repeated(n) for cost, n in costs.items() if cost and None not in costs), Cost())
    params = {path: type for each in facts for path, type in each.params.items() if not is_statistic(path)}
    shapes = [type.shape for type in params.values() if isinstance(type, TensorType) and type.has_rank]
    count = sum(map(product, shapes), start=0) if len(shapes) == len(params) else 0
    sizes = {"parameters": count, "flops": work.flops, "bytes": work.bytes}
    return {name: _measure(size) for name, size in sizes.items() if not same(size, 0)}


def _costs(box: Box) -> _Json:
    """A stack has the figures of one copy too."""
    if box.repeats == 1:
        return {"total": _measures([box])}
    unit = box.body().boxes if box.body and not box.copies else [box]
    return {"each": _measures(unit), "total": _measures(copy for part in unit for copy in part.copies)}


def _identity(box: Box, has_values: bool) -> _Json:
    """What tells a box from the other copies in its stack."""
    facts = box.facts() if box.facts else Facts()
    params = islice(facts.params.items(), _MOST_PARAMS)
    data = {
        "name": box.name,
        "key": box.key * has_values,
        "path": facts.path,
        "inside": facts.inside,
        "prefix": facts.prefix,
        "marks": facts.marks,
        "aliases": box.aliases,
        "params": [[path, str(type or UNKNOWN)] for path, type in params],
        "moreParams": max(0, len(facts.params) - _MOST_PARAMS),
        "source": legible(quote(facts.origin), 200) if facts.origin else "",
    }
    copies = [_identity(copy, has_values) for copy in box.copies]
    data["copies"] = copies if any(copy != copies[0] or "copies" in copy for copy in copies) else []
    return {name: value for name, value in data.items() if value}


def _cell(cell: Cell, group: int, offset: float, book: _Book, setting: Setting, has_values: bool) -> _Json:
    def written(marks: list[Mark]) -> str:
        return svg.elements(map(transposed, marks) if setting.downward else marks)

    body, box = cell.body, cell.box
    data: _Json = {
        "group": group,
        "offset": offset,
        "reach": [cell.top, cell.bottom],
        "length": [body.length, body.full_length],
        "ends": [body.entry, body.exit],
        "under": written(body.region(cell)),
        "marks": written(body.marks(cell)),
    }
    if box is not None:
        facts, last = box.facts() if box.facts else Facts(), (box, *box.copies)[-1]
        data["box"] = {
            "name": box.name,
            "title": title(box),
            "titleWidth": text_width(
                f"{title(box)}: {last.name}" if box.repeats > 1 else last.name, style.NAME_SIZE
            ),
            "caption": box.caption,
            "role": box.role,
            "sheet": book.children.get(id(box)),
            "loops": box.loops,
            "repeats": box.repeats,
            "failure": box.failure,
            "isCall": facts.is_call,
            "isLibrary": facts.is_library,
            "attributes": [legible(line, 200) for line in facts.attributes],
            "identity": _identity(box, has_values),
            "inputs": box.inputs,
            "outputs": box.outputs,
            **_costs(box),
        }
    return data


def _sheet(
    sheet: Sheet, outside: list[Wire] | None, setting: Setting, book: _Book, has_values: bool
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
        "cells": [_cell(cell, *where[cell], book, setting, has_values) for cell in cells],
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
    downward: bool,
    notes: Notes,
    budget: Budget,
) -> str:
    """The page. Several sheets become open frames, one above the other, each under its caption."""
    root = roots[0] if len(roots) == 1 else _stacked(roots, captions)
    opener = Opener(expand)
    opener.refuse_unknown(root)
    book = _Book(root, fold, opener, budget)
    setting, values = Setting(downward, region_colours([sheet for sheet, _ in book.sheets])), notes.values
    sheets, cells = zip(*(_sheet(*each, setting, book, values is not None) for each in book.sheets))
    data: _Json = {
        "title": legible(notes.title or (root.boxes[0].name if len(root.boxes) == 1 else "") or "Diagram"),
        "total": _measures(root.boxes),
        "theme": notes.theme,
        "color": notes.color,
        "downward": downward,
        "sheets": _rounded(sheets),
        "opened": _opened(list(cells), book, opener, shared_out(depth, root)),
        "regions": setting.regions,
        "fills": style.FILLS,
        "nominalSize": _NOMINAL_SIZE,
        # Pairs, as the keys of an object are not safe from a user's names.
        "numbers": list(notes.numbers.items()),
        "tensors": values.tensors if values else [],
        "wires": values.wires if values else {},
        "params": list(values.params.items()) if values else [],
        "seconds": values.seconds if values else {},
        "nan": values.nan if values else None,
    }
    # With no `<` in the data, no name can close its script element.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    files = resources.files(__package__) / "web"
    parts = {
        "title": escape(data["title"]),
        "style": (files / "page.css").read_text("utf-8"),
        "text": svg.TEXT_STYLE,
        "data": text,
        "script": "".join((files / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
    }
    return Template((files / "page.html").read_text("utf-8")).substitute(parts)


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
    look = "width:100%;box-sizing:border-box;height:600px;border:1px solid #c5cbd8;border-radius:8px"
    attributes = f'title="Diagram explorer" sandbox="allow-scripts allow-downloads" style="{look}"'
    return f'<iframe {attributes} srcdoc="{escape(html)}"></iframe>'
