"""Paint a figure as PNG or PDF with matplotlib, which brings along the font that layout measures."""

import io
from typing import Literal

import matplotlib.figure
import matplotlib.style
from matplotlib import patches
from matplotlib.collections import PathCollection
from matplotlib.path import Path as Outline
from matplotlib.transforms import Affine2D

from cospan.draw.glyphs import families
from cospan.draw.marks import Circle, Figure, Path, Rect, Text, formula

_ZOOM = 2.0
_MOST_PIXELS = 40e6
_LONGEST_SIDE = {"png": 32_000, "pdf": 14_400}
"""What common viewers can open, in pixels and in points."""


def _outline(mark: Rect | Circle | Path) -> Outline:
    if isinstance(mark, Circle):
        return Outline.circle((mark.x, mark.y), mark.radius)
    if isinstance(mark, Rect):
        radius = min(mark.radius, mark.width / 2, mark.height / 2)
        return patches.BoxStyle.Round(0, radius)(mark.x, mark.y, mark.width, mark.height, 1)
    points, codes = [mark.start], [Outline.MOVETO]
    for segment in mark.segments:
        points += segment
        codes += [Outline.LINETO] if len(segment) == 1 else [Outline.CURVE4] * 3
    return Outline(points, codes)


def to_bytes(figure: Figure, format: Literal["png", "pdf"]) -> bytes:
    scale = min(_ZOOM if format == "png" else 0.75, _LONGEST_SIDE[format] / max(figure.width, figure.height))
    if format == "png":
        scale = min(scale, (_MOST_PIXELS / (figure.width * figure.height)) ** 0.5)
    width, height = max(figure.width * scale, 1), max(figure.height * scale, 1)
    shapes = [mark for mark in figure.marks if not isinstance(mark, Text)]
    dashes = [() if isinstance(mark, Circle) else mark.dash for mark in shapes]
    # The user's own matplotlib settings must not change the picture.
    with matplotlib.style.context(["default", {"pdf.fonttype": 42, "text.hinting": "no_hinting"}]):
        canvas = matplotlib.figure.Figure((width / 72, height / 72), dpi=72)
        to_page = Affine2D().scale(scale / 72, -scale / 72).translate(0, height / 72) + canvas.dpi_scale_trans
        collection = PathCollection(
            [_outline(mark) for mark in shapes],
            facecolors=[mark.fill or "none" for mark in shapes],
            edgecolors=[mark.stroke or "none" for mark in shapes],
            linewidths=[mark.weight * scale for mark in shapes],
            linestyles=[
                (0, [length / mark.weight for length in dash]) if dash else "solid"
                for mark, dash in zip(shapes, dashes)
            ],
            capstyle="round",
            joinstyle="round",
            transform=to_page,
            snap=False,
        )
        canvas.add_artist(collection)
        for mark in figure.marks:
            if isinstance(mark, Text) and mark.latex:
                contours = Outline.make_compound_path(*map(_outline, formula(mark)))
                canvas.add_artist(
                    patches.PathPatch(contours, fc=mark.colour, lw=0, transform=to_page, snap=False)
                )
            # The font engine cannot draw text under a pixel high.
            elif isinstance(mark, Text) and mark.size * scale >= 1:
                canvas.text(
                    *mark.anchor,
                    mark.text,
                    fontfamily=families(mark.text),
                    fontsize=mark.size * scale,
                    fontweight="bold" if mark.bold else "normal",
                    color=mark.colour,
                    horizontalalignment="left" if mark.flush else "center",
                    transform=to_page,
                    parse_math=False,
                )
        buffer = io.BytesIO()
        canvas.savefig(buffer, format=format, metadata={"CreationDate": None} if format == "pdf" else None)
    return buffer.getvalue()
