"""Paint a figure as SVG. It has no ids and no style sheet, so pictures on one page cannot interfere."""

from collections.abc import Callable, Iterable
from html import escape

from cospan.draw import fonts
from cospan.draw.marks import Circle, Figure, Mark, Path, Rect, Text, formula, number

TEXT_STYLE = (
    f'font-family="{fonts.FAMILY}" text-anchor="middle" text-rendering="geometricPrecision" '
    'stroke-linecap="round" stroke-linejoin="round"'
)


def _paint(fill: str | None, stroke: str | None, weight: float, dash: tuple[float, ...] = ()) -> str:
    text = f'fill="{fill or "none"}"'
    if stroke:
        text += f' stroke="{stroke}" stroke-width="{number(weight)}"'
    if dash:
        text += f' stroke-dasharray="{" ".join(map(number, dash))}"'
    return text


def _outline(path: Path, number: Callable[[float], str] = number) -> str:
    parts = [f"M{number(path.start[0])} {number(path.start[1])}"]
    for segment in path.segments:
        points = " ".join(f"{number(x)} {number(y)}" for x, y in segment)
        parts.append(("L" if len(segment) == 1 else "C") + points)
    return "".join(parts)


def _text(mark: Text) -> str:
    if mark.latex:
        contours = "".join(_outline(contour, "{:.2f}".format) + "Z" for contour in formula(mark))
        return f'<path d="{contours}" fill="{mark.colour}" role="img" aria-label="{escape(mark.text)}"/>'
    x, y = mark.anchor
    options = ' text-anchor="start"' * mark.flush + ' font-weight="bold"' * mark.bold
    options += ' xml:space="preserve"' * ("  " in mark.text or mark.text != mark.text.strip())
    return (
        f'<text x="{number(x)}" y="{number(y)}" font-size="{number(mark.size)}" '
        f'fill="{mark.colour}"{options}>{escape(mark.text, quote=False)}</text>'
    )


def _element(mark: Mark) -> str:
    if isinstance(mark, Rect):
        return (
            f'<rect x="{number(mark.x)}" y="{number(mark.y)}" width="{number(mark.width)}" '
            f'height="{number(mark.height)}" rx="{number(mark.radius)}" '
            f"{_paint(mark.fill, mark.stroke, mark.weight, mark.dash)}/>"
        )
    if isinstance(mark, Circle):
        place = f'cx="{number(mark.x)}" cy="{number(mark.y)}" r="{number(mark.radius)}"'
        return f"<circle {place} {_paint(mark.fill, mark.stroke, mark.weight)}/>"
    if isinstance(mark, Path):
        return f'<path d="{_outline(mark)}" {_paint(mark.fill, mark.stroke, mark.weight, mark.dash)}/>'
    return _text(mark)


def elements(marks: Iterable[Mark]) -> str:
    return "\n".join(map(_element, marks))


def to_svg(figure: Figure) -> str:
    width, height = number(figure.width), number(figure.height)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" style="max-width:100%;height:auto" role="img" {TEXT_STYLE}>\n'
        f"{elements(figure.marks)}\n</svg>\n"
    )
