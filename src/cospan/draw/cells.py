"""The cells of a layout and their links, and the look of each kind: its room, its ports and its marks.

Here x runs along the wires and y across them. A picture that runs downwards is laid out the same way,
with each block of text turned, and is mirrored at the end.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

from cospan.draw import style
from cospan.draw.marks import Circle, Mark, Path, Rect, Text, moved, polyline
from cospan.draw.sheet import Box, Wire

PITCH = 20.0
_LABEL_LIFT = 3.5
_HANGER = 25.0
_RADIUS = 11.0


Kind = Literal["input", "output", "box", "dot", "bend", "stub", "pass"]


@dataclass(eq=False, slots=True)
class Cell:
    kind: Kind
    box: Box | None = None
    wire: int = -1
    ins: "list[Link]" = field(default_factory=list)
    outs: "list[Link]" = field(default_factory=list)
    row: int = 0
    """The cell's place in its column."""
    x: float = 0.0
    y: float = 0.0
    top: float = 0.0
    bottom: float = 0.0
    """How far the cell reaches from `y`, with its labels; `top` is negative."""
    body: "Body" = field(init=False)

    @property
    def ordered(self) -> bool:
        """Whether the order of the ports means anything."""
        return self.kind == "box"


@dataclass(eq=False, slots=True)
class Link:
    wire: int
    source: Cell
    target: Cell = field(init=False)
    start: float = 0.0
    end: float = 0.0
    """The ports' offsets from the `y` of their cells."""
    label: str = ""
    trunk: bool = False
    """Carries a wire on from one of its several dots."""
    swapped: bool = False
    """It is in a swap that was written out, whose wires bend alike."""

    @property
    def start_y(self) -> float:
        return self.source.y + self.start

    @property
    def end_y(self) -> float:
        return self.target.y + self.end


@dataclass(frozen=True, slots=True)
class Setting:
    """What every cell of one picture shares."""

    downward: bool = False
    regions: Mapping[str, str] = field(default_factory=dict)
    """The colour of each party."""


@dataclass(slots=True)
class Drawn:
    """A sheet as marks, with the heights at which its boundary wires meet its two ends."""

    marks: list[Mark]
    length: float
    breadth: float
    inputs: list[float]
    outputs: list[float]


class TextBlock:
    """Lines of upright text, one above the other."""

    def __init__(self, lines: Sequence[Text], setting: Setting) -> None:
        self.lines, self.downward = lines, setting.downward
        self.width = max((line.width for line in lines), default=0.0)
        self.height = sum(line.height for line in lines)
        self.along: float = self.height if self.downward else self.width
        self.across: float = self.width if self.downward else self.height

    def at(self, x: float, y: float) -> list[Mark]:
        """The lines, with the block centred on a point."""
        marks: list[Mark] = []
        top = -self.height / 2
        for line in self.lines:
            dx, dy = (line.width - self.width) / 2 if line.flush else 0.0, top + line.height / 2
            dx, dy = (dy, dx) if self.downward else (dx, dy)
            marks.append(line._replace(x=x + dx, y=y + dy))
            top += line.height
        return marks


def small(text: str, colour: str = style.MUTED, flush: bool = False, bold: bool = False) -> Text:
    return Text(0, 0, text, style.SMALL_SIZE, colour, bold, flush)


def title(box: Box) -> str:
    return f"{box.name} ×{box.repeats}".lstrip() if box.repeats > 1 else box.name


def heading(box: Box, size: float, colour: str, bold: bool = False, flush: bool = False) -> Text:
    """A box's name, or its mathematics, whose letters are smaller for their size."""
    if not box.latex:
        return Text(0, 0, title(box), size, colour, bold, flush)
    latex = box.latex + (rf"\;\times\!{box.repeats}" if box.repeats > 1 else "")
    return Text(0, 0, title(box), 1.3 * size, colour, bold, flush, latex)


class Body:
    """A cell with nothing to show but its labels.

    Wires arrive at `entry` and leave at `exit`, both measured from the cell's `x`.
    """

    fans_in = fans_out = False
    """Whether links may meet the cell from above and below."""
    entry = exit = length = lead = 0.0
    """Labels start `lead` after the exit."""
    top, bottom = -8.0, 8.0
    labels: Sequence[tuple[Link, TextBlock]] = ()

    def set_labels(self, cell: Cell, wires: Sequence[Wire], setting: Setting) -> None:
        self.labels = [
            (link, TextBlock([small(link.label, style.wire_colour(wires[link.wire]))], setting))
            for link in cell.outs
            if link.label
        ]

    def fit(self, cell: Cell) -> None:
        """Place the ports, and say how far the cell reaches."""
        cell.top = min([self.top, *(link.start - _LABEL_LIFT - text.across for link, text in self.labels)])
        cell.bottom = self.bottom

    def stretch(self, cell: Cell, highest: float, lowest: float) -> None:
        """Move the ports to meet their wires, if the body can grow that far."""

    @property
    def full_length(self) -> float:
        return max([self.length + 10, *(self.exit + self.lead + 8 + text.along for _, text in self.labels)])

    def region(self, cell: Cell) -> list[Mark]:
        """What goes under the wires."""
        return []

    def marks(self, cell: Cell) -> list[Mark]:
        """What goes over the wires, around the cell's own origin."""
        start = self.exit + self.lead + 9
        return [
            mark
            for link, text in self.labels
            for mark in text.at(start + text.along / 2, link.start - _LABEL_LIFT - text.across / 2)
        ]


PASSING = Body()


class Boundary(Body):
    """An end of a sheet. It always has room for a label, so wires keep their spacing through a frame."""

    def __init__(self, label: str, setting: Setting) -> None:
        self.top = min(self.top, -_LABEL_LIFT - TextBlock([small(label)], setting).across)


class Dot(Body):
    """A copy, or any other spider."""

    def __init__(self, cell: Cell, wire: Wire) -> None:
        self.colour = style.wire_colour(wire)
        self.fans_in, self.fans_out = len(cell.ins) > 1, len(cell.outs) > 1
        self.lead = _RADIUS * self.fans_in

    def marks(self, cell: Cell) -> list[Mark]:
        return [Circle(0, 0, 4.5, self.colour), *super().marks(cell)]


class Stub(Body):
    """A discard."""

    def __init__(self, wire: Wire) -> None:
        self.colour = style.wire_colour(wire)

    def marks(self, cell: Cell) -> list[Mark]:
        return [polyline([(0, -5), (0, 5)], self.colour, 2, None, "stub")]


class Bend(Body):
    """A cup or a cap: half a turn between two ports on one side."""

    length = 24.0

    def __init__(self, cell: Cell, wire: Wire) -> None:
        self.wire = wire
        self.entry = self.exit = 0.0 if cell.ins else self.length
        self.ports = [-14.0, 14.0]

    def fit(self, cell: Cell) -> None:
        for link, port in zip(cell.ins, self.ports):
            link.end = port
        for link, port in zip(cell.outs, self.ports):
            link.start = port
        self.top, self.bottom = self.ports[0] - 8, self.ports[1] + 8
        super().fit(cell)

    def stretch(self, cell: Cell, highest: float, lowest: float) -> None:
        first, second = [link.start_y - cell.y for link in cell.ins] or [
            link.end_y - cell.y for link in cell.outs
        ]
        if first + cell.top - self.ports[0] > highest and second + 8 < lowest and second - first >= PITCH:
            self.ports = [first, second]
            self.fit(cell)

    def marks(self, cell: Cell) -> list[Mark]:
        first, second = self.ports
        x, bulge = self.entry, min(31.0, (second - first) * 0.68) * (1 if cell.ins else -1)
        turn = Path((x, first), (((x + bulge, first), (x + bulge, second), (x, second)),), None)
        return [*stroked(turn, self.wire), *super().marks(cell)]


def stroked(path: Path, wire: Wire) -> list[Mark]:
    """A path in the look of a wire."""
    if wire.highlighted:
        glow = path._replace(stroke=style.HIGHLIGHT, weight=12, part="region")
        return [glow, *stroked(path, replace(wire, highlighted=False))]
    path = path._replace(stroke=style.wire_colour(wire))
    if wire.line == "bundle":
        return [path._replace(weight=4.6), path._replace(stroke=style.PAPER, weight=1.6)]
    if wire.line == "ragged":
        return [path._replace(weight=2.4, dash=(9, 4.5, 1, 4.5, 4, 4.5))]
    return [path._replace(weight=1.2 if wire.line == "thin" else 2.6 if wire.clash else 2.0)]


class Hanging(Body):
    """A body under which parameters, and the message of a failed check, can hang."""

    def __init__(self, box: Box, setting: Setting) -> None:
        self.box, self.setting = box, setting
        shut = box.inner is None
        self.params = TextBlock([small(line) for line in box.params if shut], setting)
        is_explained_inside = box.inner is not None and any(inner.failure for inner in box.inner.boxes)
        lines = () if is_explained_inside else box.failure
        self.failure = TextBlock([small(line, style.RED, flush=True) for line in lines], setting)
        self.outline = style.RED if box.failure else style.OUTLINE
        self.hang = (_HANGER + self.params.across if self.params.lines else 0.0) + (
            8 + self.failure.across if lines else 0.0
        )

    def set_length(self, length: float) -> None:
        self.length = max(length, self.params.along, self.failure.along)
        self.entry, self.exit = (self.length - length) / 2, (self.length + length) / 2

    def hanging(self, start: float, below: float | None = None) -> list[Mark]:
        middle, edge = self.length / 2, start if below is None else below
        marks: list[Mark] = []
        if self.params.lines:
            tip, base = edge + 13, edge + 21
            triangle = [(middle, tip), (middle + 5.5, base), (middle - 5.5, base), (middle, tip)]
            if tint := self.setting.regions.get(self.box.owner or ""):
                reach, depth = max(self.params.along / 2 + 5, 12), _HANGER + self.params.across - 8
                marks.append(Rect(middle - reach, tip - 3, 2 * reach, depth, 7, tint, part="region"))
            marks += [
                polyline([(middle, start), (middle, tip + 1)], style.HANGER, 1.3, None, "hanger"),
                polyline(triangle, None, 0, style.HANGER, "hanger"),
                *self.params.at(middle, edge + _HANGER + self.params.across / 2),
            ]
            edge += _HANGER + self.params.across
        return marks + self.failure.at(middle, edge + 8 + self.failure.across / 2)

    def halo(self, outline: Rect) -> list[Mark]:
        """The colour of the box's party, and the glow of a highlighted box."""
        x, y, width, height = outline[:4]
        tints = [(self.setting.regions.get(self.box.party or ""), 9)]
        tints.append((self.box.glow, 7))
        return [
            Rect(x - by, y - by, width + 2 * by, height + 2 * by, outline.radius + by, tint, part="region")
            for tint, by in tints
            if tint
        ]


class Round(Hanging):
    """An operator of two operands, as its sign in a circle. The first operand is the upper one."""

    fans_in = True

    def __init__(self, box: Box, setting: Setting) -> None:
        super().__init__(box, setting)
        self.length = 2 * _RADIUS
        self.entry = self.exit = self.lead = _RADIUS
        self.top, self.bottom = -_RADIUS, _RADIUS

    def region(self, cell: Cell) -> list[Mark]:
        return self.halo(Rect(0, -_RADIUS, self.length, self.length, _RADIUS, None))

    def marks(self, cell: Cell) -> list[Mark]:
        box, ink = self.box, style.ink_on(self.box.colour, style.INK)
        return [
            Circle(
                _RADIUS,
                0,
                _RADIUS,
                box.colour or style.PAPER,
                style.OUTLINE,
                1.3,
                "box",
                box.name,
                "operator",
            ),
            Text(_RADIUS, -0.4 * (not self.setting.downward), box.symbol, style.NAME_SIZE, ink),
            *super().marks(cell),
        ]


class Disc(Hanging):
    """A box drawn as a spider: its wires meet at its centre, in any order."""

    def __init__(self, cell: Cell, box: Box, setting: Setting) -> None:
        super().__init__(box, setting)
        if box.role == "free" and box.caption:  # Its data, such as a phase in the ZX calculus.
            box = box._replace(name=f"{box.name}({box.caption})" if box.name else box.caption)
        self.text = heading(box, 12.0, style.ink_on(box.colour, style.INK))
        self.lead = max(self.text.width / 2 + 5, _RADIUS) if self.text.text or box.latex else 7.0
        self.length = max(2 * self.lead, self.params.along, self.failure.along)
        self.entry = self.exit = self.length / 2
        self.top, self.bottom = -self.lead, self.lead + self.hang
        self.fans_in, self.fans_out = len(cell.ins) > 1, len(cell.outs) > 1

    def region(self, cell: Cell) -> list[Mark]:
        radius = self.lead
        return self.halo(Rect(self.entry - radius, -radius, 2 * radius, 2 * radius, radius, None))

    def marks(self, cell: Cell) -> list[Mark]:
        box = self.box
        disc = Circle(self.entry, 0, self.lead, box.colour or style.FILLS[box.role], self.outline, 1.3, "box")
        text = [self.text._replace(x=self.entry)] if self.text.text or box.latex else []
        return [
            disc._replace(name=box.name, role="spider"),
            *text,
            *self.hanging(self.lead),
            *super().marks(cell),
        ]


class Plain(Hanging):
    """A closed box."""

    def __init__(self, box: Box, setting: Setting) -> None:
        super().__init__(box, setting)
        is_minor = box.role in ("primitive", "shape", "value")
        ink, muted = (style.ink_on(box.colour, colour) for colour in (style.INK, style.MUTED))
        lines = [heading(box, 12.0 if is_minor else style.NAME_SIZE, ink)]
        lines += [small(box.caption, muted)] * bool(box.caption)
        self.text = TextBlock(lines + [Text(0, 0, name, 12.0, ink) for name in box.followers], setting)
        pad_x, pad_y = (8.0, 6.0) if is_minor else (12.0, 9.5)
        pad_along, pad_across = (pad_y, pad_x) if setting.downward else (pad_x, pad_y)
        self.stack = 6.0 if box.repeats > 1 else 0.0
        self.set_length(max(self.text.along + 2 * pad_along, 26) + self.stack)
        self.half = max(self.text.across / 2 + pad_across, 13)
        self.ins: list[float] = []
        self.outs: list[float] = []

    def _pitch(self) -> float:
        return max([PITCH, *(text.across + 7 for _, text in self.labels)])

    def fit(self, cell: Cell) -> None:
        self.ins = self.ins or _spread(len(cell.ins), PITCH)
        self.outs = self.outs or _spread(len(cell.outs), self._pitch())
        for link, port in zip(cell.ins, self.ins):
            link.end = port
        for link, port in zip(cell.outs, self.outs):
            link.start = port
        ports = self.ins + self.outs
        self.upper = min([-self.half, *(port - 11 for port in ports)])
        self.lower = max([self.half, *(port + 11 for port in ports)])
        self.top, self.bottom = self.upper - self.stack, self.lower + self.hang
        super().fit(cell)

    def stretch(self, cell: Cell, highest: float, lowest: float) -> None:
        for side, pitch in (("ins", PITCH), ("outs", self._pitch())):
            links: list[Link] = getattr(cell, side)
            if len(links) < 2:
                continue
            if side == "ins":
                wanted = [link.end if link.source.body.fans_out else link.start_y - cell.y for link in links]
            else:
                wanted = [link.start if link.target.body.fans_in else link.end_y - cell.y for link in links]
            if any(lower - upper < pitch - 0.01 for upper, lower in pairwise(wanted)):
                continue
            before = getattr(self, side)
            setattr(self, side, wanted)
            self.fit(cell)
            is_too_tall = self.lower - self.upper > 2 * self.half + (22 + pitch) * len(links)
            if is_too_tall or cell.top - 10 < highest or cell.bottom + 10 > lowest:
                setattr(self, side, before)
                self.fit(cell)

    def _outline(self) -> Rect:
        box = self.box
        fill = style.RED_FILL if box.failure else box.colour or style.FILLS[box.role]
        length, height = self.exit - self.entry - self.stack, self.lower - self.upper
        outline = Rect(
            self.entry, self.upper, length, height, 7, fill, self.outline, 2 if box.failure else 1.3
        )._replace(name=box.name, role=box.role)
        if box.role == "value":
            return outline._replace(radius=13, stroke=style.HANGER)
        return outline._replace(dash=(4, 4)) if box.role == "gap" else outline

    def _corner(self, outline: Rect) -> list[Mark]:
        if not (side := self.box.corner):
            return []
        x, y, r = outline.x + outline.width * (side > 0), outline.y, outline.radius
        bend = (x - side * r * 0.45, y), (x, y + r * 0.45), (x, y + r)
        wedge = ((x - side * r, y),), bend, ((x, y + 13),), ((x - side * 13, y),)
        return [Path((x - side * 13, y), wedge, None, 0, (), self.outline, "corner")]

    def region(self, cell: Cell) -> list[Mark]:
        return self.halo(self._outline())

    def marks(self, cell: Cell) -> list[Mark]:
        outline = self._outline()
        behind = [outline._replace(weight=1.0, part="stack")] if self.stack else []
        return [
            *moved(behind, 6, -6),
            *moved(behind, 3, -3),
            outline,
            *self._corner(outline),
            *self.text.at(outline.x + outline.width / 2, outline.y + outline.height / 2),
            *self.hanging(self.lower),
            *super().marks(cell),
        ]


class Tapered(Plain):
    """A triangle or a trapezium. It narrows towards its outputs, unless they outnumber its inputs."""

    def __init__(self, box: Box, setting: Setting) -> None:
        super().__init__(box, setting)
        self.widens = (len(box.outputs) + (box.corner < 0) > len(box.inputs)) != box.flipped
        self.taper = 0.0 if box.shape == "triangle" else 0.55
        if not self.taper:  # The least triangle round a rectangle is twice as long and twice as wide.
            self.set_length(max(2 * self.text.along + 14, 34))
        self.half = self.half / 0.62 if self.taper else self.text.across + 7

    def set_labels(self, cell: Cell, wires: Sequence[Wire], setting: Setting) -> None:
        super().set_labels(cell, wires, setting)
        self.wires = wires

    def stretch(self, cell: Cell, highest: float, lowest: float) -> None:
        """It keeps its symmetry."""

    def marks(self, cell: Cell) -> list[Mark]:
        box = self._outline()
        wide, narrow = (self.exit, self.entry) if self.widens else (self.entry, self.exit)
        ends = (
            [(link.wire, link.end) for link in cell.ins]
            if self.widens
            else [(k.wire, k.start) for k in cell.outs]
        )
        leads = [m for w, y in ends for m in stroked(Path((narrow, y), (((wide, y),),), None), self.wires[w])]
        tip = [(narrow, self.upper * self.taper), (narrow, self.lower * self.taper)]
        corners = [(wide, self.upper), *dict.fromkeys(tip), (wide, self.lower), (wide, self.upper)]
        outline = polyline(corners, box.stroke, box.weight, box.fill, "box")
        share = 0.5 if self.taper else (self.text.along / 2 + 5) / (self.exit - self.entry)
        return [
            *leads,
            outline._replace(name=box.name, role=self.box.shape or ""),
            *self.text.at(wide + share * (narrow - wide), 0),
            *self.hanging(self.lower * (1 + self.taper) / 2, self.lower),
            *Body.marks(self, cell),
        ]


def _spread(count: int, pitch: float) -> list[float]:
    return [(port - (count - 1) / 2) * pitch for port in range(count)]
