"""From graphs and a user's options to a picture, or to the page that explores one."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, Unpack

from cospan.check.arguments import type_of
from cospan.check.check import check
from cospan.dialects.ragged.values import of_examples
from cospan.draw.explorer import Notes
from cospan.draw.flattening import checked_if_small
from cospan.draw.fonts import legible
from cospan.draw.picture import (
    MOST_BOXES,
    MOST_BOXES_EXPLORED,
    MOST_BOXES_INLINE,
    Options,
    Page,
    Picture,
    format_of,
)
from cospan.draw.reading import Reader
from cospan.draw.rows import with_rows_checked
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.support.errors import CheckError, CospanError, suggestion
from cospan.types.tensors import Type, as_type

FilePath = str | os.PathLike[str]


class Style(TypedDict, total=False):
    """The options that every picture takes."""

    depth: int | None
    expand: str | Collection[str] | None
    fold: bool
    direction: Literal["right", "down"]
    width: float | None
    max_boxes: int


class EquationStyle(Style, total=False):
    """The options of a picture whose sides are settled."""

    types: Sequence[object]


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


def _require_path(path: object) -> None:
    if isinstance(path, str | os.PathLike):
        format_of(path)
    elif path is not None:
        raise CospanError(f"expected a file name, not {path!r:.80}")


def _saved(picture: Picture, path: FilePath | None) -> Picture:
    if path is not None:
        picture.save(path)
    return picture


def draw(
    graph: Graph[Op],
    path: Any,
    types: Sequence[object],
    params: Mapping[str, Any] | None = None,
    inputs: Sequence[object] | None = None,
    notes: Notes = Notes(),  # noqa: B008 (it is frozen)
    /,
    **options: Unpack[Style],
) -> Picture:
    """`path` is a file's name, None, or the first of the types."""
    if isinstance(path, Type | Mapping):
        path, types = None, (path, *types)
    _require_path(path)
    if path is not None and format_of(path) == "html":
        options = {"max_boxes": MOST_BOXES_EXPLORED, **options}
    declared = list(map(as_type, of_examples(types)))
    if inputs is None:
        chosen = _options(options)
        checked = with_rows_checked(checked_if_small(graph, declared, params))
        return _saved(Picture([Reader().read(checked)], chosen, notes=notes), path)
    if not isinstance(inputs, tuple):
        raise CospanError("inputs= takes a tuple with one value for each input, as in inputs=(x,)")
    if len(inputs) != len(graph.inputs):
        raise CheckError(f"the diagram has {len(graph.inputs)} inputs, but is given {len(inputs)}")
    from cospan.draw.values import observe

    # Each of several equal layers has its own values.
    chosen = _options({"fold": False, **options})
    given = declared or [each if isinstance(each, Type) else type_of(each) for each in of_examples(inputs)]
    checked = with_rows_checked(check(graph, given, params, tolerant=True))
    sheet = Reader().read(checked)
    values = None if checked.failures else observe(checked, sheet, inputs, params, notes.color == "time")
    return _saved(Picture([sheet], chosen, notes=replace(notes, values=values)), path)


def explore(
    graph: Graph[Op],
    inputs: Sequence[object],
    params: Mapping[str, Any] | None,
    title: object,
    color: object,
    theme: object,
    /,
    **options: Unpack[Style],
) -> Page:
    from cospan.draw.colouring import notes_of

    runs = not (_are(Type, inputs) and (inputs or graph.inputs or params is None))
    notes = notes_of(graph, title, color, theme, runs)
    # Each of several equal layers has its own number.
    options = {"max_boxes": MOST_BOXES_EXPLORED, "fold": not (runs or notes.numbers), **options}
    types, arrays = ((), inputs) if runs else (inputs, None)
    return draw(graph, None, types, params, arrays, notes, **options).page()


def inline(graph: Graph[Op]) -> str:
    """The SVG that a notebook shows."""
    return draw(graph, None, (), max_boxes=MOST_BOXES_INLINE).svg


def equation(
    graphs: Sequence[Graph[Op]],
    path: FilePath | None,
    types: Sequence[object],
    reasons: Sequence[str],
    highlights: Sequence[Collection[int]],
    **options: Unpack[Style],
) -> Picture:
    _require_path(path)
    chosen = _options(options)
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
