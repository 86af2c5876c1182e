"""Lay out a sheet, with the frames open inside it, as a figure, and put figures on a page."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations

from cospan.draw import cells, style
from cospan.draw.cells import Body, Cell, Drawn, Setting, TextBlock, small, stroked
from cospan.draw.crossings import order
from cospan.draw.grid import Grid, Network
from cospan.draw.marks import Figure, Mark, Path, Rect, Text, moved, polyline, rounded, transposed
from cospan.draw.placing import place
from cospan.draw.routing import Routes, route
from cospan.draw.sheet import Box, Sheet, Wire
from cospan.draw.unet import lay_out_u, skips

_FRAME_SHARE = 0.88
"""How much of the length of a row the inside of a frame may take."""
_MARGIN = 14.0
_LEADING = 26.0


class Frame(cells.Hanging):
    """An open box: a sheet under a title."""

    def __init__(self, box: Box, outside: list[Wire], setting: Setting, limit: float, level: int) -> None:
        super().__init__(box, setting)
        assert box.inner is not None
        self.sheet, self.level = box.inner, level
        self.drawn = _draw(box.inner, outside, setting, limit * _FRAME_SHARE, level + 1)
        colour = style.RED if box.failure else "#49526a"
        lines = [cells.heading(box, style.NAME_SIZE, colour, box.repeats > 1, flush=True)]
        self.title = TextBlock(lines + [cells.small(box.caption, flush=True)] * bool(box.caption), setting)
        self.side = 10.0 + (12 + 8 * box.loops if box.loops else 0)
        self.head = 16 + self.title.across + (6 + 8 * box.loops if box.loops else 0)
        self.set_length(max(self.drawn.length + 2 * self.side, self.title.along + 28))
        ports = self.drawn.inputs or self.drawn.outputs or [self.drawn.breadth / 2]
        self.origin = -sum(ports) / len(ports)
        self.top = self.origin - self.head
        self.edge = self.origin + self.drawn.breadth + 12
        self.bottom = self.edge + self.hang

    def fit(self, cell: Cell) -> None:
        for link, y in zip(cell.ins, self.drawn.inputs):
            link.end = self.origin + y
        for link, y in zip(cell.outs, self.drawn.outputs):
            link.start = self.origin + y
        super().fit(cell)

    def _outline(self) -> Rect:
        fill = style.FRAME_FILLS[self.level % 2]
        line = style.RED if self.box.failure else self.box.colour or style.FRAME_LINE
        size = self.exit - self.entry, self.edge - self.top
        return Rect(
            self.entry,
            self.top,
            *size,
            14,
            fill,
            line,
            2.5 if self.box.colour else 1,
            (),
            "frame",
            self.box.name,
        )

    def region(self, cell: Cell) -> list[Mark]:
        return self.halo(self._outline()) if self.box.glow else []

    def marks(self, cell: Cell) -> list[Mark]:
        left = (self.length - self.drawn.length) / 2
        right = left + self.drawn.length
        marks: list[Mark] = [self._outline()]
        marks += self.title.at(self.entry + 14 + self.title.along / 2, self.top + 9 + self.title.across / 2)
        for wires, ports, start, end in (
            (self.sheet.inputs, self.drawn.inputs, self.entry, left),
            (self.sheet.outputs, self.drawn.outputs, right, self.exit),
        ):
            for wire, y in zip(wires, ports):
                lead = Path((start, self.origin + y), (((end, self.origin + y),),), None)
                marks += stroked(lead, self.sheet.wires[wire])
        for carry in range(self.box.loops):
            marks += self._feedback(carry, left, right)
        marks += moved(self.drawn.marks, left, self.origin)
        return marks + self.hanging(self.edge) + super().marks(cell)

    def _feedback(self, carry: int, left: float, right: float) -> list[Mark]:
        """A dashed loop over the body, from an output back to the input that it becomes."""
        colour = style.wire_colour(self.sheet.wires[self.sheet.inputs[carry]])
        start, end = self.origin + self.drawn.outputs[carry], self.origin + self.drawn.inputs[carry]
        reach, top, r = 12.0 + 8 * carry, self.origin - 10 - 8 * carry, 8.0
        east, west, middle = right + reach, left - reach, (left + right) / 2
        corners = (right, start), (east, start), (east, top), (west, top), (west, end), (left, end)
        arrow = [(middle - 5, top), (middle + 4, top - 4), (middle + 4, top + 4), (middle - 5, top)]
        return [
            Path((east - r, start), tuple(rounded(corners, r)[1:]), colour, 1.3, (4, 4)),
            polyline(arrow, None, 0, colour, "wire"),
        ]


def _body(
    cell: Cell, sheet: Sheet, outside: Sequence[Wire] | None, setting: Setting, limit: float, level: int
) -> Body:
    box = cell.box
    if box is not None:
        if box.inner is None and box.shape not in (None, "box"):
            return cells.Disc(cell, box, setting) if box.shape == "spider" else cells.Tapered(box, setting)
        if box.inner is not None:
            return Frame(box, [sheet.wires[wire] for wire in box.inputs + box.outputs], setting, limit, level)
        is_round = box.symbol and len(box.inputs) == 2 and not (box.params or box.failure)
        return cells.Round(box, setting) if is_round else cells.Plain(box, setting)
    wire = sheet.wires[cell.wire]
    if cell.kind == "dot":
        return cells.Dot(cell, wire)
    if cell.kind == "bend":
        return cells.Bend(cell, wire)
    if cell.kind == "stub":
        return cells.Stub(wire)
    beyond = outside[len(sheet.inputs) + cell.row] if outside and cell.kind == "output" else wire
    return cells.Boundary(beyond.type if beyond.clash or beyond.type != wire.type else "", setting)


def arrange(sheet: Sheet, outside: Sequence[Wire] | None, setting: Setting, limit: float, level: int) -> Grid:
    """The sheet in ordered columns, with every cell's size and height settled."""
    network = Network(sheet)
    grid = network.grid()
    order(grid, network.is_written)
    for column in grid if network.is_written else ():
        for upper, lower in combinations([link for cell in column for link in cell.outs], 2):
            if upper.target.row > lower.target.row:
                upper.swapped = lower.swapped = True
    label(grid, sheet, outside)
    for column in grid:
        for cell in column:
            if cell.kind == "pass":
                cell.body = cells.PASSING
            else:
                cell.body = _body(cell, sheet, outside, setting, limit, level)
                cell.body.set_labels(cell, sheet.wires, setting)
            cell.body.fit(cell)
    place(grid)
    return grid


def _band_head(setting: Setting) -> float:
    return TextBlock([small("backward", bold=True)], setting).across + 16


def _halves(grid: Grid, routes: Routes, setting: Setting) -> list[Mark]:
    """A band under each half of a derivative, in every row that has some of it."""
    turn = min(i for i, column in enumerate(grid) for cell in column if cell.box and cell.box.backward)
    marks: list[Mark] = []
    for row in routes.rows:
        cells = [cell for index in row for cell in grid[index]]
        top, bottom = min(cell.y + cell.top for cell in cells), max(cell.y + cell.bottom for cell in cells)
        for name, tint in style.HALVES.items():
            half = [cell for i in row if (i >= turn) == (name == "backward") for cell in grid[i] if cell.box]
            if half:
                title = TextBlock([small(name, bold=True)], setting)
                start = min(cell.x for cell in half) - 9
                end = max(start + title.along + 16, *(cell.x + cell.body.full_length for cell in half))
                marks.append(Rect(start, top, end - start, bottom - top + 6, 10, tint, part="region"))
                marks += title.at(start + 8 + title.along / 2, top + 5 + title.across / 2)
    return marks


def _draw(sheet: Sheet, outside: Sequence[Wire] | None, setting: Setting, limit: float, level: int) -> Drawn:
    grid = arrange(sheet, outside, setting, limit, level)
    has_halves = {box.backward for box in sheet.boxes} == {False, True}
    if has_halves:
        for column in grid:
            for cell in column[:1]:
                cell.top -= _band_head(setting)
    # Skips, and what is saved for a backward half, would snake from row to row.
    routes = route(grid, limit, 0 if has_halves else 1 if skips(sheet) else 6)
    visible = [cell for column in grid for cell in column if cell.kind != "pass"]
    marks = _halves(grid, routes, setting) if has_halves else []
    marks += [
        path._replace(stroke=setting.regions[party], weight=16, part="region")
        for wire, path in routes.paths
        if (party := sheet.wires[wire].party)
    ]
    for cell in visible:
        marks += moved(cell.body.region(cell), cell.x, cell.y)
    for wire, path in routes.paths:
        marks += stroked(path, sheet.wires[wire])
    for cell in visible:
        marks += moved(cell.body.marks(cell), cell.x, cell.y)
    return Drawn(
        marks, routes.length, routes.breadth + 6 * has_halves, [c.y for c in grid[0]], [c.y for c in grid[-1]]
    )


def region_colours(sheets: Sequence[Sheet]) -> dict[str, str]:
    """A colour for each party that the sheets, and the frames open in them, name."""
    parties: set[str | None] = set()
    pending = list(sheets)
    while pending:
        sheet = pending.pop()
        parties.update(wire.party for wire in sheet.wires)
        parties.update(party for box in sheet.boxes for party in (box.party, box.owner))
        pending += [box.inner for box in sheet.boxes if box.inner is not None]
    names = sorted(filter(None, parties))
    return {name: style.REGIONS[index % len(style.REGIONS)] for index, name in enumerate(names)}


def lay_out(sheet: Sheet, setting: Setting, limit: float) -> Figure:
    """The figure of a sheet, without margins, in rows of about `limit` pixels at most."""
    only = sheet.boxes[0] if len(sheet.boxes) == 1 and sheet.boxes[0].repeats == 1 else None
    is_whole = only and (only.inputs, only.outputs, only.loops) == (sheet.inputs, sheet.outputs, 0)
    whole = only.inner if only and is_whole and only.inner else sheet
    if figure := lay_out_u(whole, setting, partial(_draw, limit=float("inf"), level=0)):
        return figure
    drawn = _draw(sheet, None, setting, limit, 0)
    if setting.downward:
        return Figure(drawn.breadth, drawn.length, [transposed(mark) for mark in drawn.marks])
    return Figure(drawn.length, drawn.breadth, drawn.marks)


def _is_news(cell: Cell, port: int, sheet: Sheet) -> bool:
    wire = sheet.wires[cell.outs[port].wire]
    box = cell.box
    if box is None:
        # A cup or a unit is where its wire begins.
        return not cell.ins and port == 0 and (cell.kind == "bend" or len(cell.outs) == 1)
    if wire.clash:
        return True
    if box.inner is not None:
        return box.inner.wires[box.inner.outputs[port]].type != wire.type
    if box.role == "value" and (wire.line == "thin" or wire.type.endswith("[()]")):
        return False
    before = [sheet.wires[w].type for w in box.inputs]
    if len(box.outputs) == 1:
        return wire.type not in before
    return set(before) != {wire.type} and before[port : port + 1] != [wire.type]


def label(grid: Grid, sheet: Sheet, outside: Sequence[Wire] | None) -> None:
    """Set the links' labels. `outside` has the input and output wires of the frame around the sheet."""
    for column in grid:
        for cell in column:
            if cell.kind == "input":
                wire = sheet.wires[cell.wire]
                if outside is None:
                    cell.outs[0].label = ": ".join(filter(None, (wire.name, wire.type)))
                elif outside[cell.row].type != wire.type or (wire.clash and not outside[cell.row].clash):
                    cell.outs[0].label = wire.type
            elif cell.kind != "pass":
                for port, link in enumerate(cell.outs):
                    if _is_news(cell, port, sheet):
                        wire, own = sheet.wires[link.wire], cell.box.gives if cell.box else ()
                        link.label = (wire.clash and port < len(own) and own[port]) or wire.type


def _sign(sign: str, reason: str) -> Figure:
    symbol = Text(0, 0, sign, 22, style.INK)
    note = TextBlock([small(reason)] if reason else [], Setting())
    width, half = max(symbol.width, note.width) + 36, symbol.height / 2 + note.height
    return Figure(
        width, 2 * half, [symbol._replace(x=width / 2, y=half), *note.at(width / 2, note.height / 2)]
    )


def _beside(figures: Sequence[Figure]) -> Figure:
    height = max(figure.height for figure in figures)
    marks: list[Mark] = []
    x = 0.0
    for figure in figures:
        marks += moved(figure.marks, x, (height - figure.height) / 2)
        x += figure.width
    return Figure(x, height, marks)


def _key(party: str, colour: str) -> Figure:
    name = small(party, flush=True)
    swatch = Rect(0, 0, 20, 14, 5, colour, style.FRAME_LINE, 0.8, part="legend")
    return Figure(name.width + 44, 14, [swatch, name._replace(x=26 + name.width / 2, y=7)])


def _rows(figures: Sequence[Figure], limit: float) -> list[Figure]:
    rows: list[list[Figure]] = []
    for figure in figures:
        if not rows or sum(other.width for other in rows[-1]) + figure.width > limit:
            rows.append([])
        rows[-1].append(figure)
    return [_beside(row) for row in rows]


def compose(
    figures: Sequence[Figure],
    sign: str,
    reasons: Sequence[str],
    regions: Mapping[str, str],
    limit: float,
    note: str = "",
) -> Figure:
    """One page on its own paper, so that it reads the same on a light theme and a dark one."""
    terms = [figures[0]]
    for index, figure in enumerate(figures[1:]):
        terms.append(_beside([_sign(sign, reasons[index] if index < len(reasons) else ""), figure]))
    rows = _rows(terms, limit) + _rows([_key(*region) for region in regions.items()], limit)
    if note:
        line = small(note, flush=True)
        rows.append(Figure(line.width, line.height, [line._replace(x=line.width / 2, y=line.height / 2)]))
    marks: list[Mark] = []
    y = _MARGIN
    for row in rows:
        marks += moved(row.marks, _MARGIN, y)
        y += row.height + _LEADING
    width, height = round(max(row.width for row in rows) + 2 * _MARGIN), round(y - _LEADING + _MARGIN)
    return Figure(width, height, [Rect(0, 0, width, height, 8, style.PAPER, part="paper"), *marks])
