"""The four shapes that every picture is made of, in pixels, with y growing downwards."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cospan.draw import fonts
from cospan.support.errors import CospanError

Point = tuple[float, float]
Segment = tuple[Point, ...]
"""The end of a straight line, or the two controls and the end of a cubic curve."""


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    radius: float
    fill: str | None
    stroke: str | None = None
    weight: float = 1.3
    dash: tuple[float, ...] = ()
    part: str = "box"
    name: str = ""
    role: str = ""
    """What TikZ calls a box's node, and its style."""


class Circle(NamedTuple):
    x: float
    y: float
    radius: float
    fill: str | None
    stroke: str | None = None
    weight: float = 1.3
    part: str = "dot"
    name: str = ""
    role: str = ""


class Path(NamedTuple):
    start: Point
    segments: tuple[Segment, ...]
    stroke: str | None
    weight: float = 2.0
    dash: tuple[float, ...] = ()
    fill: str | None = None
    part: str = "wire"
    name: str = ""
    role: str = ""


class Text(NamedTuple):
    """One line, centred on a point; `flush` holds its left end still if the font is narrower."""

    x: float
    y: float
    text: str
    size: float
    colour: str
    bold: bool = False
    flush: bool = False
    latex: str = ""
    """Mathematics to typeset in place of the text."""

    @property
    def extent(self) -> tuple[float, float]:
        if not self.latex:
            return fonts.text_width(self.text, self.size, self.bold), self.size * fonts.LINE_HEIGHT
        from cospan.draw.glyphs import typeset

        try:
            _, left, top, right, bottom = typeset(self.latex)
        except CospanError:  # TikZ takes a paper's own macros. The other formats refuse them.
            left, top, right, bottom = 0, 0, 0.35 * len(self.latex), 0
        return (right - left) * self.size, max(bottom - top + 0.2, 1) * self.size

    @property
    def width(self) -> float:
        return self.extent[0]

    @property
    def height(self) -> float:
        return self.extent[1]

    @property
    def anchor(self) -> Point:
        """The point of the baseline that painters align to."""
        return self.x - self.width / 2 if self.flush else self.x, self.y + self.size * fonts.BASELINE


Mark = Rect | Circle | Path | Text


@dataclass(frozen=True, slots=True)
class Figure:
    """Marks in painting order, inside a rectangle whose corner is the origin."""

    width: float
    height: float
    marks: list[Mark]


def moved(marks: Iterable[Mark], dx: float, dy: float) -> list[Mark]:
    result: list[Mark] = []
    for mark in marks:
        if isinstance(mark, Path):
            segments = tuple([tuple([(x + dx, y + dy) for x, y in segment]) for segment in mark.segments])
            result.append(Path((mark.start[0] + dx, mark.start[1] + dy), segments, *mark[2:]))
        else:
            result.append(mark._replace(x=mark.x + dx, y=mark.y + dy))
    return result


def transposed(mark: Mark) -> Mark:
    """The mark mirrored in the diagonal, with its text still upright."""
    if isinstance(mark, Path):
        segments = tuple(tuple((y, x) for x, y in segment) for segment in mark.segments)
        return mark._replace(start=(mark.start[1], mark.start[0]), segments=segments)
    if isinstance(mark, Rect):
        return mark._replace(x=mark.y, y=mark.x, width=mark.height, height=mark.width)
    return mark._replace(x=mark.y, y=mark.x)


def mirrored(mark: Mark) -> Mark:
    """The mark with y negated."""
    if isinstance(mark, Path):
        segments = tuple(tuple((x, -y) for x, y in segment) for segment in mark.segments)
        return mark._replace(start=(mark.start[0], -mark.start[1]), segments=segments)
    return mark._replace(y=-mark.y - (mark.height if isinstance(mark, Rect) else 0))


def recoloured(figure: Figure, theme: Callable[[str], str]) -> Figure:
    marks = [
        mark._replace(colour=theme(mark.colour))
        if isinstance(mark, Text)
        else mark._replace(fill=mark.fill and theme(mark.fill), stroke=mark.stroke and theme(mark.stroke))
        for mark in figure.marks
    ]
    return Figure(figure.width, figure.height, marks)


def formula(mark: Text) -> list[Path]:
    """The contours of a text's mathematics, to be filled as one shape."""
    from cospan.draw.glyphs import typeset

    contours, left, top, right, bottom = typeset(mark.latex)
    x, y = mark.x - mark.size * (left + right) / 2, mark.y - mark.size * (top + bottom) / 2
    placed = [[tuple((x + mark.size * a, y + mark.size * b) for a, b in s) for s in c] for c in contours]
    return [Path(start[0], tuple(rest), None, 0, (), mark.colour) for start, *rest in placed]


def polyline(points: list[Point], stroke: str | None, weight: float, fill: str | None, part: str) -> Path:
    return Path(points[0], tuple((point,) for point in points[1:]), stroke, weight, (), fill, part)


def rounded(points: Sequence[Point], radius: float) -> list[Segment]:
    """From the first point on, through corners that are right angles, up to the end of the last bend."""
    segments: list[Segment] = []
    for before, (x, y), after in zip(points, points[1:], points[2:]):
        near = [
            (x + max(-radius, min(a - x, radius)), y + max(-radius, min(b - y, radius)))
            for a, b in (before, after)
        ]
        segments += [(near[0],), (*((a + 0.55 * (x - a), b + 0.55 * (y - b)) for a, b in near), near[1])]
    return segments


def number(value: float) -> str:
    """A coordinate as text, to a tenth of a pixel."""
    return f"{value:z.1f}".removesuffix(".0")
