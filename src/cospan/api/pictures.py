"""Pictures of diagrams and equations, and the page that explores one."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from cospan.check.arguments import type_of
from cospan.check.check import check
from cospan.draw.flattening import checked_if_small
from cospan.draw.fonts import legible
from cospan.draw.picture import MOST_BOXES, MOST_BOXES_INLINE, Options, Page, Picture, format_of
from cospan.draw.reading import Reader
from cospan.draw.rows import with_rows_checked
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.support.errors import CheckError, CospanError, suggestion
from cospan.types.ragged_examples import of_examples
from cospan.types.tensors import Type, as_type

if TYPE_CHECKING:
    from cospan.api.diagram import Diagram

__all__ = ["Picture", "draw_equation"]

_Path = str | os.PathLike[str] | None
_DEFAULTS: dict[str, Any] = {
    "depth": None,
    "expand": (),
    "fold": True,
    "direction": "right",
    "width": 1500,
    "max_boxes": MOST_BOXES,
}


def _options(given: Mapping[str, Any]) -> Options:
    for name in given.keys() - _DEFAULTS.keys():
        raise CospanError(f"a picture has no option {name!r}{suggestion(name, _DEFAULTS)}")
    chosen = _DEFAULTS | dict(given)
    depth, expand, fold, direction, width, max_boxes = (chosen[name] for name in _DEFAULTS)
    names = [expand] if isinstance(expand, str) else [] if expand is None else expand
    demands = [
        ("depth", "a count of levels", depth is None or (isinstance(depth, Integral) and int(depth) >= 0)),
        ("expand", "a name or a list of names", isinstance(names, Collection) and _are(str, names)),
        ("fold", "True or False", isinstance(fold, bool)),
        ("direction", '"right" or "down"', direction in ("right", "down")),
        (
            "width",
            "100 pixels or more, or None",
            width is None or (isinstance(width, Real) and float(width) >= 100),
        ),
        ("max_boxes", "a count from 1 up", isinstance(max_boxes, Integral) and int(max_boxes) >= 1),
    ]
    for name, wanted, holds in demands:
        if not holds:
            raise CospanError(f"{name}= takes {wanted}, not {chosen[name]!r:.80}")
    return Options(depth, tuple(names), fold, direction == "down", float(width or "inf"), int(max_boxes))


def _are(kind: type, values: Collection[Any]) -> bool:
    return all(isinstance(value, kind) for value in values)


def _graph(diagram: Diagram) -> Graph[Op]:
    graph = getattr(diagram, "graph", None)
    if not isinstance(graph, Graph):
        raise CospanError(f"only a diagram can be drawn, not {diagram!r:.80}")
    return graph


def _require_path(path: object) -> None:
    if isinstance(path, str | os.PathLike):
        format_of(path)
    elif path is not None:
        raise CospanError(f"expected a file name, not {path!r:.80}")


def _saved(picture: Picture, path: _Path) -> Picture:
    if path is not None:
        picture.save(path)
    return picture


def draw(
    diagram: Diagram,
    path: _Path | Type = None,
    *types: Any,
    params: Mapping[str, Any] | None = None,
    inputs: Sequence[Any] | None = None,
    **options: Any,
) -> Picture:
    """The picture of a diagram at these input types, saved if a path comes before them.

    `depth` opens that many levels of definitions, and `expand` those with a name or a dotted path.
    `fold=False` shows equal layers one by one. `direction` is "right" or "down". Rows wrap at `width`
    pixels, and what lies beyond `max_boxes` is summarised. Given `inputs`, a page shows their values.
    """
    if isinstance(path, Type | Mapping):
        path, types = None, (path, *types)
    _require_path(path)
    graph, declared = _graph(diagram), list(map(as_type, of_examples(types)))
    if inputs is None:
        chosen = _options(options)
        checked = with_rows_checked(checked_if_small(graph, declared, params))
        return _saved(Picture([Reader().read(checked)], chosen), path)
    if not isinstance(inputs, tuple):
        raise CospanError("inputs= takes a tuple with one value for each input, as in inputs=(x,)")
    if len(inputs) != len(graph.inputs):
        raise CheckError(f"the diagram has {len(graph.inputs)} inputs, but is given {len(inputs)}")
    from cospan.draw.values import observe

    # Each of several equal layers has its own values.
    chosen = _options({"fold": False} | options)
    given = declared or [each if isinstance(each, Type) else type_of(each) for each in of_examples(inputs)]
    checked = with_rows_checked(check(graph, given, params, tolerant=True))
    sheet = Reader().read(checked)
    values = None if checked.failures else observe(checked, sheet, inputs, params)
    return _saved(Picture([sheet], chosen, values=values), path)


def explore(diagram: Diagram, *inputs: Any, **options: Any) -> Page:
    """An interactive page. Given values for its inputs, the diagram is run. Types may stand for them."""
    if _are(Type, inputs) and (inputs or _graph(diagram).inputs or "params" not in options):
        return draw(diagram, None, *inputs, **options).page()
    return draw(diagram, inputs=inputs, **options).page()


def inline(diagram: Diagram) -> str:
    """The SVG that a notebook shows."""
    return draw(diagram, max_boxes=MOST_BOXES_INLINE).svg


def draw_equation(
    *diagrams: Diagram,
    path: _Path = None,
    types: Sequence[Any] = (),
    reasons: Sequence[str] = (),
    highlights: Sequence[Collection[int]] = (),
    **options: Any,
) -> Picture:
    """Diagrams side by side with `=` between them. It draws the claim, and does not test it.

    `types` are those of every diagram's inputs. `reasons` go over the signs, and `highlights` has, for each
    diagram, the indices of boxes to pick out, or `~index` for a wire.
    The options are those of `Diagram.draw`.
    """
    _require_path(path)
    chosen, graphs = _options(options), list(map(_graph, diagrams))
    if len(graphs) < 2:
        raise CospanError("an equation has two diagrams or more")
    if isinstance(reasons, str) or len(reasons) >= len(graphs):
        raise CospanError(f"reasons= takes a list of texts, one for each of the {len(graphs) - 1} signs")
    reader, picked = Reader(), [*highlights, *[()] * len(graphs)]
    sheets = [
        reader.read(checked_if_small(graph, list(map(as_type, types))), set(boxes))
        for graph, boxes in zip(graphs, picked)
    ]
    return _saved(Picture(sheets, chosen, reasons=[legible(str(reason)) for reason in reasons]), path)
