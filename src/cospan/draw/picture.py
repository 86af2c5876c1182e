"""What drawing returns: a picture that shows in a notebook and saves in any format, or a page."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cospan.draw import dot, explorer, layout, style, svg, tidying, tikz
from cospan.draw.cells import Setting
from cospan.draw.layout import lay_out, region_colours
from cospan.draw.marks import Figure, recoloured
from cospan.draw.sheet import Sheet
from cospan.draw.styling import Rule, styled
from cospan.draw.unet import as_u
from cospan.draw.view import DEEPEST, Budget, default_depth, shared_out, view
from cospan.support.errors import CospanError, suggestion
from cospan.support.files import write_atomically

FORMATS = ("svg", "png", "pdf", "dot", "gv", "tikz", "tex", "html")

MOST_BOXES = 3000
MOST_BOXES_EXPLORED = 10_000
MOST_BOXES_INLINE = 400
"""A picture with more boxes in sight is summarised."""
_CELLS_PER_BOX = 20


class Options(NamedTuple):
    """How to show a diagram; `Diagram.draw` says what each means."""

    depth: int | None = None
    expand: tuple[str, ...] = ()
    fold: bool = True
    direction: str = "right"
    width: float = 1500
    max_boxes: int = MOST_BOXES
    rules: Sequence[Rule] = ()
    """What `style`, `latex` and `highlight` come to."""
    show_types: bool = True
    show_params: bool = True
    show_seeds: bool = False
    group: tidying.Group = False
    theme: str = "light"
    as_written: bool = False
    engine: str = "cospan"


def format_of(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        known = ", ".join(f".{name}" for name in FORMATS)
        message = f"cannot draw to {os.fspath(path)!r}: its name must end in one of {known}"
        raise CospanError(message + suggestion(suffix, FORMATS))
    return suffix


def _depth_of_u(sheet: Sheet, depth: int, fold: bool) -> int:
    """The least depth, from this one, at which all the levels of a U-Net show."""
    ends = (
        sheet.inputs,
        sheet.outputs + tuple(w for box in sheet.boxes[-1:] for w in box.inputs if not box.body),
    )
    if not all(any(len(sheet.wires[wire].sizes) >= 4 for wire in side) for side in ends):
        return depth
    best, most = depth, 1
    while depth <= DEEPEST and (depth == best or not shared_out(depth, sheet).basics):
        budget = Budget(MOST_BOXES_INLINE, _CELLS_PER_BOX * MOST_BOXES_INLINE)
        if (found := as_u(view(sheet, depth, (), fold, budget))) and len(found[1]) > most:
            best, most = depth, len(found[1])
        depth += 1
    return best


class Page:
    """An interactive page in one piece of HTML. A notebook shows it in a frame."""

    def __init__(self, html: str) -> None:
        self.html = html

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to a file."""
        write_atomically(path, self.html.encode())

    def _repr_html_(self) -> str:
        return explorer.embedded(self.html)

    def __repr__(self) -> str:
        return "<Page: save it as .html, or show it in a notebook>"


class Picture:
    """A drawn diagram or equation. A notebook shows it, and `save` writes it to a file."""

    def __init__(
        self,
        sheets: Sequence[Sheet],
        options: Options,
        sign: str = "=",
        reasons: Sequence[str] = (),
        notes: explorer.Notes | None = None,
        key: Mapping[str, str] | None = None,
        note: str = "",
    ) -> None:
        sheets, self._key, self._note = styled(sheets, options.rules), key or {}, note
        self._sheets, self._options, self._sign, self._reasons = sheets, options, sign, reasons
        self._notes = notes or explorer.Notes()
        self._depth = depth = min(map(default_depth, sheets)) if options.depth is None else options.depth
        if options.depth is None and len(sheets) == 1 and options.engine == "cospan":
            depth = _depth_of_u(sheets[0], depth, options.fold)
        budget = self._budget()
        views = [view(sheet, depth, options.expand, options.fold, budget) for sheet in sheets]
        views = tidying.grouped(views, options.group) if options.group else views
        for change, is_wanted in (
            (tidying.with_hidden_glows, options.rules),
            (tidying.without_types, not options.show_types),
            (tidying.without_params, not options.show_params),
        ):
            views = [tidying.everywhere(change, sheet) for sheet in views] if is_wanted else views
        self._views, self._theme = views, style.THEMES[options.theme]
        self._setting = Setting(options.direction == "down", region_colours(self._views))

    def _budget(self) -> Budget:
        return Budget(self._options.max_boxes, _CELLS_PER_BOX * max(self._options.max_boxes, 100))

    def _captions(self) -> list[str]:
        reasons = [*self._reasons, *[""] * len(self._sheets)]
        return ["", *(f"{self._sign} {reason}".strip() for reason in reasons)]

    @cached_property
    def _figure(self) -> Figure:
        width = self._options.width
        # Height costs a reader nothing but scrolling, so pictures that run downwards do not wrap.
        limit = float("inf") if self._setting.downward else width
        figures = [lay_out(sheet, self._setting, limit) for sheet in self._views]
        key = {**self._setting.regions, **self._key}
        figure = layout.compose(figures, self._sign, self._reasons, key, width, self._note)
        return figure if self._options.theme == "light" else recoloured(figure, self._theme)

    def _by_graphviz(self, format: str) -> bytes:
        formulas: dot.Formulas = {}
        source = dot.to_dot(self._views, self._captions(), self._setting, self._theme, formulas)
        return dot.rendered(source, format, formulas)

    @cached_property
    def svg(self) -> str:
        """The picture as SVG."""
        if self._options.engine == "graphviz":
            return self._by_graphviz("svg").decode()
        return svg.to_svg(self._figure)

    def page(self) -> Page:
        """The same diagram as an interactive page."""
        options, captions = self._options, self._captions()
        return Page(
            explorer.to_html(
                self._sheets,
                captions,
                self._depth,
                options.expand,
                options.fold,
                self._setting.downward,
                replace(self._notes, theme="dark") if options.theme == "dark" else self._notes,
                self._budget(),
            )
        )

    def render(self, format: str) -> bytes:
        """The bytes of a file in one of the formats: svg, png, pdf, dot, tikz, tex or html."""
        format = format_of(f"picture.{format}")
        if self._options.engine == "graphviz" and format not in ("dot", "gv"):
            return self._by_graphviz(format)
        if format in ("png", "pdf"):
            from cospan.draw import printing

            return printing.to_bytes(self._figure, "png" if format == "png" else "pdf")
        if format in ("dot", "gv"):
            return dot.to_dot(self._views, self._captions(), self._setting, self._theme).encode()
        if format in ("tikz", "tex"):
            return (tikz.to_tikz if format == "tikz" else tikz.to_latex)(self._figure).encode()
        return (self.svg if format == "svg" else self.page().html).encode()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture in the format that the file's suffix names."""
        write_atomically(path, self.render(format_of(path)))

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"<Picture, {self._figure.width:.0f} × {self._figure.height:.0f}>"
