"""Find the nested skips of a U-Net, and lay it out as a U: down the left arm and up the right."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from cospan.draw import style
from cospan.draw.cells import Drawn, Setting, stroked
from cospan.draw.folding import compacted
from cospan.draw.marks import (
    Circle,
    Figure,
    Mark,
    Path,
    Point,
    Text,
    mirrored,
    moved,
    polyline,
    rounded,
    transposed,
)
from cospan.draw.sheet import Box, Sheet, Wire
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step

_INSET = 46.0
"""How much narrower each level is than the one above, on either side."""
_BEND = 14.0
_LEVEL_GAP = 34.0
_LONGEST_PATH = 20
_ENLARGING = ("transpose1d", "transpose2d", "transpose3d", "upsample", "interpolate", "resize")


class Skip(NamedTuple):
    """A wire, and the boxes from `start` up to `join` that it goes past."""

    wire: int
    start: int
    join: int


def _rescales(sheet: Sheet, wire: int, boxes: Sequence[Box]) -> bool:
    """Whether the boxes work at another resolution, which sets a U-Net's skip apart from a residual."""
    own = sheet.wires[wire].sizes
    shapes = (sheet.wires[w].sizes for box in boxes for w in box.outputs)
    return any(
        len(sizes) == len(own) >= 4
        and sizes[0] == own[0]
        and sorted(sizes) != sorted(own)
        and all(a not in (b, "1") for a, b in zip(sizes[-2:], own[-2:]))
        for sizes in shapes
    ) or any(part in name.lower() for box in boxes for name in box.aliases for part in _ENLARGING)


def skips(sheet: Sheet) -> list[Skip]:
    """The skips that lie one within another, from the outermost."""
    boxes = sheet.boxes
    if len(boxes) > 400 or any(box.backward or box.column is not None for box in boxes):
        return []
    starts = dict.fromkeys(sheet.inputs, 0) | {w: i + 1 for i, box in enumerate(boxes) for w in box.outputs}
    last = {wire: index for index, box in enumerate(boxes) for wire in box.inputs}
    first = {wire: index for index, box in reversed(list(enumerate(boxes))) for wire in box.inputs}

    def is_skip(wire: int, start: int, join: int) -> bool:
        """What it goes past must start from the same place. It may be cropped before it is joined."""
        siblings = boxes[start - 1].outputs if start else (wire,)
        is_fork = any(first.get(other, join) < join for other in siblings)
        ends = [join, *(last[w] for w in boxes[join].outputs if w in last and boxes[join].role == "shape")]
        return is_fork and wire not in sheet.outputs and any(len({*boxes[i].inputs}) > 1 for i in ends)

    spans = [
        Skip(w, starts[w], join) for w, join in last.items() if w in starts and is_skip(w, starts[w], join)
    ]
    nested: list[Skip] = []
    # Only what is as large as the image can be a skip: a time embedding reaches as far.
    rank = min(4, max((len(sheet.wires[skip.wire].sizes) for skip in spans), default=0))
    spans = [
        s
        for s in spans
        if len((wire := sheet.wires[s.wire]).sizes) >= rank or not wire.type or "..." in wire.type
    ]
    for skip in sorted(spans, key=lambda skip: (skip.start, -skip.join)):
        if nested and not nested[-1].start < skip.start < skip.join < nested[-1].join:
            continue
        if (
            _rescales(sheet, skip.wire, boxes[skip.start : skip.join])
            or boxes[skip.join].name == "concatenate"
        ):
            nested.append(skip)
    if len(nested) == 1 and not _rescales(sheet, nested[0].wire, boxes[nested[0].start : nested[0].join]):
        return []
    return nested


def _dissolved(sheet: Sheet) -> Sheet:
    """The boxes of its open blocks, in one sheet. Each layer's name tells which block it was in."""
    whole = Sheet(list(sheet.wires), [], sheet.inputs)

    def place(part: Sheet, wires: dict[int, int], around: Box | None) -> tuple[int, ...]:
        def image(wire: int) -> int:
            if wire not in wires:
                wires[wire] = whole.add_wire(part.wires[wire])
            return wires[wire]

        for box in part.boxes:
            box = box._replace(inputs=tuple(map(image, box.inputs)))
            if around:
                is_layer = box.role in ("layer", "norm", "lookup") and box.name in box.aliases
                path = f"{around.name}.{box.name}" if is_layer else box.name
                while len(path) > _LONGEST_PATH and path.count(".") > 1:
                    path = "…" + path.partition(".")[2]
                box = box._replace(
                    name=path, glow=box.glow or around.glow, colour=box.colour or around.colour
                )
            if box.inner and box.role == "layer" and box.repeats == 1 and not (box.basic or box.failure):
                given = place(box.inner, dict(zip(box.inner.inputs, box.inputs)), box)
                wires.update(zip(box.outputs, given))
            else:
                whole.boxes.append(box._replace(outputs=tuple(map(image, box.outputs))))
        return tuple(map(image, part.outputs))

    whole.outputs = place(sheet, {wire: wire for wire in sheet.inputs}, None)
    return compacted(whole)


def _is_function(sheet: Sheet) -> bool:
    steps = [Step(None, box.inputs, box.outputs) for box in sheet.boxes]
    is_ordered = Graph(len(sheet.wires), steps, sheet.inputs, sheet.outputs).is_ordered
    return is_ordered and all(_is_function(box.inner) for box in sheet.boxes if box.inner)


def as_u(sheet: Sheet) -> tuple[Sheet, list[Skip], list[Sheet]] | None:
    """The sheet, its skips and the pieces between them. Blocks lose their frames if skips end in them."""
    found = [(sheet, skips(sheet))]
    if any(box.inner for box in sheet.boxes) and _is_function(sheet):
        nested, outer = skips(flat := _dissolved(sheet)), found[0][1]
        if len(nested) > len(outer) or any(sheet.boxes[skip.join].inner for skip in outer):
            found.insert(0, (flat, nested))
    ways = ((each, nested, pieces) for each, nested in found if nested and (pieces := _pieces(each, nested)))
    return next(ways, None)


def _sides(sheet: Sheet, skip: Skip) -> set[int]:
    """The wires that do not follow from the image, such as a time embedding."""
    before = {skip.wire}
    for box in reversed(sheet.boxes):
        before.update(box.inputs if before.intersection(box.outputs) else ())
    images = sorted((w for w in sheet.inputs if w in before), key=lambda w: -len(sheet.wires[w].sizes))
    trunk = {skip.wire, *images[:1]}
    for box in sheet.boxes:
        trunk.update(box.outputs if trunk.intersection(box.inputs) else ())
    return set(range(len(sheet.wires))) - trunk


def _pieces(sheet: Sheet, nested: Sequence[Skip]) -> list[Sheet] | None:
    """The stretches between the ends of skips. None unless the image alone leads from each to the next.

    Another wire that does is cut, and has a tag with its name at each end.
    """
    sides, tags = _sides(sheet, nested[0]), dict[int, str]()
    cuts = [0, *(skip.start for skip in nested), *(skip.join for skip in reversed(nested)), len(sheet.boxes)]
    depth, inputs, pieces = len(nested), sheet.inputs, []
    for place, (start, stop) in enumerate(pairwise(cuts)):
        boxes, outputs = sheet.boxes[start:stop], sheet.outputs
        made = {*inputs, *(wire for box in boxes for wire in box.outputs)}
        arriving = sorted({wire for box in boxes for wire in box.inputs if wire in tags})
        boxes = [*(Box(tags[wire], (), (wire,), "value") for wire in arriving), *boxes]
        if place < 2 * depth:
            later = {*sheet.outputs, *(wire for box in sheet.boxes[stop:] for wire in box.inputs)}
            skip = nested[place if place < depth else 2 * depth - 1 - place]
            for wire in sorted(made & later & sides):
                tags[wire] = sheet.wires[wire].name or f"#{len(tags) + 1}"
                boxes.append(Box(tags[wire], (wire,), (), "value"))
            onward = (made & later) - sides - {each.wire for each in nested} or made & {skip.wire}
            if len(onward) != 1:
                return None
            outputs = (*onward, *({skip.wire} - onward if place < depth else ()))
        if not made.union(arriving).issuperset([*outputs, *(wire for box in boxes for wire in box.inputs)]):
            return None
        pieces.append(compacted(Sheet(sheet.wires, boxes, inputs, outputs)))
        inputs = outputs[:1]
        if depth <= place < 2 * depth:
            inputs = skip.wire, outputs[0]
    return pieces


def _upturned(marks: Sequence[Mark]) -> list[Mark]:
    """Marks that run upwards from y = 0. The lines of a block of text keep their order."""
    result: list[Mark] = []
    block: list[Text] = []
    for mark in [*marks, None]:
        if block and not (
            isinstance(mark, Text) and abs(mark.y - block[-1].y - (mark.height + block[-1].height) / 2) < 0.01
        ):
            shift = block[0].y - block[0].height / 2 + block[-1].y + block[-1].height / 2
            result += moved(block, 0, -shift)
            block = []
        if isinstance(mark, Text):
            block.append(mark)
        elif mark is not None:
            result.append(mirrored(mark))
    return result


def _wire(wire: Wire, *points: Point) -> list[Mark]:
    return stroked(Path(points[0], (*rounded(points, _BEND), (points[-1],)), None), wire)


def _jog(wire: Wire, start: Point, end: Point) -> list[Mark]:
    middle = (start[1] + end[1]) / 2
    return stroked(Path(start, (((start[0], middle), (end[0], middle), end),), None), wire)


def _arrow(wire: Wire, x: float, y: float, dx: float, dy: float) -> Mark:
    back = [(x - 5 * dx + 4.5 * side * dy, y - 5 * dy + 4.5 * side * dx) for side in (1, -1)]
    return polyline(
        [back[0], (x + 5 * dx, y + 5 * dy), back[1], back[0]], None, 0, style.wire_colour(wire), "wire"
    )


def lay_out_u(
    sheet: Sheet, setting: Setting, draw: Callable[[Sheet, list[Wire] | None, Setting], Drawn]
) -> Figure | None:
    """None if the sheet is no U, or if other wires run between its levels."""
    if (found := as_u(sheet)) is None:
        return None
    sheet, nested, pieces = found
    depth = len(nested)

    def stretch(place: int, piece: Sheet) -> Drawn:
        """A skip arrives from the left. If it is the last that its box reads, the piece is mirrored."""
        last = next((box.inputs for box in piece.boxes if {*piece.inputs} <= {*box.inputs}), ())
        turns = place > depth and [w for w in last if w in piece.inputs][:2] == [*piece.inputs[::-1]]
        piece = replace(piece, inputs=piece.inputs[::-1]) if turns else piece
        outside = [piece.wires[wire] for wire in piece.inputs + piece.outputs] if place else None
        own = draw(piece, outside, replace(setting, downward=place != depth))
        if turns:
            own.marks = moved(map(mirrored, own.marks), 0, own.breadth)
            own.inputs, own.outputs = (
                [own.breadth - y for y in ys] for ys in (own.inputs[::-1], own.outputs)
            )
        return own

    drawn = [stretch(*each) for each in enumerate(pieces)]
    down, foot, up = drawn[:depth], drawn[depth], drawn[:depth:-1]
    # Each arm is placed by the wire at its lower end.
    reach = [
        (a.breadth - a.outputs[0]) + b.inputs[-1] + 30 + 2 * _INSET * i
        for i, (a, b) in enumerate(zip(down, up))
    ]
    span = max(*reach, foot.length + 2 * _BEND + 2 * _INSET * (depth - 1))
    margin = max(arm.outputs[0] - _INSET * level for level, arm in enumerate(down))
    wires: list[Mark] = []
    marks: list[Mark] = []
    y = width = 0.0
    above: list[Point] = []
    for level, (left, right, skip) in enumerate(zip(down, up, nested)):
        west, east = margin + _INSET * level, margin + span - _INSET * level
        falling, rising, long = pieces[level], pieces[-1 - level], sheet.wires[skip.wire]
        height = max(left.length, right.length)
        x0, x1, top, y = west - left.outputs[0], east - right.inputs[-1], y, y + height + 20
        marks += moved(map(transposed, left.marks), x0, top + height - left.length)
        marks += moved(_upturned([transposed(mark) for mark in right.marks]), x1, top + height)
        for port, (wire, x) in enumerate(zip(falling.inputs, left.inputs)):
            start = above[0] if above and not port else (x0 + x, top)
            wires += _jog(falling.wires[wire], start, (x0 + x, top))
            wires += _wire(falling.wires[wire], (x0 + x, top), (x0 + x, top + height - left.length))
        for port, (wire, x) in enumerate(zip(rising.outputs, right.outputs)):
            wires += _wire(rising.wires[wire], (x1 + x, top + height - right.length), (x1 + x, top))
            wires += _jog(
                rising.wires[wire], (x1 + x, top), above[1] if above and not port else (x1 + x, top)
            )
        into, climbing = x1 + right.inputs[0], rising.wires[rising.inputs[-1]]
        wires += _wire(falling.wires[falling.outputs[0]], (west, top + height), (west, y))
        wires += _wire(climbing, (east, y), (east, top + height))
        corners = [(x0 + left.outputs[-1], y), (into, y), (into, top + height)]
        if len(left.outputs) == 1:
            marks.append(Circle(west, y, 4.5, style.wire_colour(long)))
        else:
            corners.insert(0, (corners[0][0], top + height))
        wires += _wire(long, *corners)
        marks += [_arrow(long, (west + into) / 2, y, 1, 0), _arrow(climbing, east, y - 6, 0, -1)]
        above, y, width = [(west, y), (east, y)], y + _LEVEL_GAP, max(width, x1 + right.breadth)
    (west, _), (east, _) = above
    x, y, base = (west + east - foot.length) / 2, y - 8, pieces[depth]
    entering, leaving = y + foot.inputs[0], y + foot.outputs[0]
    wires += _wire(base.wires[base.inputs[0]], above[0], (west, entering), (x, entering))
    wires += _wire(base.wires[base.outputs[0]], (x + foot.length, leaving), (east, leaving), above[1])
    return Figure(width, y + foot.breadth, [*wires, *marks, *moved(foot.marks, x, y)])
