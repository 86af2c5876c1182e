"""From graphs and a user's options to a picture, or to the page that explores one."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, Unpack

from cospan.check.arguments import type_of
from cospan.check.check import check
from cospan.dialects.ragged.values import of_examples
from cospan.draw.diff import KEY, Differ
from cospan.draw.explorer import Notes
from cospan.draw.flattening import checked_if_small
from cospan.draw.fonts import legible
from cospan.draw.picture import (
    MOST_BOXES_EXPLORED,
    MOST_BOXES_INLINE,
    Options,
    Page,
    Picture,
    format_of,
)
from cospan.draw.reading import Reader
from cospan.draw.rows import with_rows_checked
from cospan.draw.style import THEMES
from cospan.draw.styling import BoxStyle, rules_of
from cospan.draw.tidying import without_state
from cospan.draw.written import as_written
from cospan.graph.hypergraph import Graph
from cospan.graph.terms import Term, leaf
from cospan.ir.op import Op
from cospan.support.errors import CheckError, CospanError, suggestion
from cospan.types.tensors import Type, as_type

FilePath = str | os.PathLike[str]


class PageStyle(TypedDict, total=False):
    """The options that the explorer shares with pictures."""

    depth: int | None
    expand: str | Collection[str] | None
    fold: bool
    direction: Literal["right", "down"]
    width: float | None
    max_boxes: int
    style: Mapping[str, BoxStyle] | None
    latex: Mapping[str, str] | None
    highlight: str | Collection[str] | None


class Style(PageStyle, total=False):
    """The options that every picture takes."""

    show_types: bool
    show_params: bool
    show_seeds: bool
    group: bool | Sequence[str] | Sequence[Sequence[str]]
    theme: Literal["light", "dark", "grey", "gray"]
    as_written: bool
    engine: Literal["cospan", "graphviz"]


class EquationStyle(Style, total=False):
    """The options of a picture whose sides are settled."""

    types: Sequence[object]


_DEFAULTS: dict[str, Any] = Options._field_defaults | dict.fromkeys(("style", "latex", "highlight"))
_SWITCHES = ("fold", "show_types", "show_params", "show_seeds", "as_written")


def _options(given: Mapping[str, Any]) -> Options:
    for name in given.keys() - (known := Style.__annotations__).keys():
        raise CospanError(f"a picture has no option {name!r}{suggestion(name, known)}")
    chosen = _DEFAULTS | dict(given)
    depth, expand, _, direction, width, max_boxes = (chosen[name] for name in Options._fields[:6])
    names, picked = (
        [x] if isinstance(x, str) else [] if x is None else x for x in (expand, chosen["highlight"])
    )
    looks: Any = {} if chosen["style"] is None else chosen["style"]
    latex: Any = {} if chosen["latex"] is None else chosen["latex"]
    group = chosen["group"]
    runs = [group] if not isinstance(group, list | tuple) or _are(str, group) else group
    demands = [
        ("depth", "a count of levels", depth is None or (isinstance(depth, Integral) and int(depth) >= 0)),
        ("expand", "a name or a list of names", isinstance(names, Collection) and _are(str, names)),
        *((name, "True or False", isinstance(chosen[name], bool)) for name in _SWITCHES),
        ("highlight", "a name or a list of names", isinstance(picked, Collection) and _are(str, picked)),
        ("style", "a dict of styles by name or path", isinstance(looks, Mapping) and _are(str, looks)),
        ("latex", "a dict of formulas by name or path", isinstance(latex, Mapping) and _are(str, latex)),
        ("theme", '"light", "dark" or "grey"', chosen["theme"] in tuple(THEMES)),
        ("engine", '"cospan" or "graphviz"', chosen["engine"] in ("cospan", "graphviz")),
        (
            "group",
            "True, False, or lists of two names or more",
            isinstance(group, bool)
            or all(isinstance(r, list | tuple) and len(r) > 1 and _are(str, r) for r in runs),
        ),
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
    chosen |= {"expand": tuple(names), "width": float(width or "inf"), "max_boxes": int(max_boxes)}
    chosen["group"] = group if isinstance(group, bool) else tuple(map(tuple, runs))
    chosen["rules"] = rules_of(looks, latex, sorted(picked))
    return Options._make(chosen[name] for name in Options._fields)


def _state(graph: Graph[Op]) -> tuple[list[int], list[int]]:
    """The inputs and outputs that are only the seed and the statistics of a model in training."""
    uses = Counter([*graph.outputs, *(wire for box in graph.boxes for wire in box.inputs)])
    found = [box for box in graph.boxes if box.label.kind == "training"]
    reads, writes = {w for box in found for w in box.inputs[-2:]}, {box.outputs[-1] for box in found}
    inputs, outputs = (
        [port for port, wire in enumerate(side) if wire in state and uses[wire] == 1]
        for side, state in ((graph.inputs, reads), (graph.outputs, writes))
    )
    return inputs, outputs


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
    term: Term[Op] | None = None,
    notes: Notes = Notes(),  # noqa: B008 (it is frozen)
    /,
    **options: Unpack[Style],
) -> Picture:
    """`path` is a file's name, None, or the first of the types. `term` is the graph as it was composed."""
    if isinstance(path, Type | Mapping):
        path, types = None, (path, *types)
    _require_path(path)
    if path is not None and format_of(path) == "html":
        options = {"max_boxes": MOST_BOXES_EXPLORED, "show_seeds": True, **options}
    declared = list(map(as_type, of_examples(types)))
    if inputs is None:
        chosen = _options(options)
        if chosen.as_written:
            return _saved(
                Picture([as_written(term or leaf(graph), declared, params)], chosen, notes=notes), path
            )
        sheet, note = Reader().read(with_rows_checked(checked_if_small(graph, declared, params))), ""
        if not chosen.show_seeds and any(state := _state(graph)):
            sheet = without_state(sheet, *state)
            note = "In training. The seed and the statistics are not drawn."
        return _saved(Picture([sheet], chosen, notes=notes, note=note), path)
    if options.get("as_written"):
        raise CospanError("as_written= shows no values, so it takes types and not inputs")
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
    **options: Unpack[PageStyle],
) -> Page:
    from cospan.draw.colouring import notes_of

    runs = not (_are(Type, inputs) and (inputs or graph.inputs or params is None))
    notes = notes_of(graph, title, color, theme, runs)
    # Each of several equal layers has its own number.
    options = {"max_boxes": MOST_BOXES_EXPLORED, "fold": not (runs or notes.numbers), **options}
    types, arrays = ((), inputs) if runs else (inputs, None)
    return draw(graph, None, types, params, arrays, None, notes, **options, show_seeds=True).page()


def inline(graph: Graph[Op]) -> str:
    """The SVG that a notebook shows."""
    return draw(graph, None, (), max_boxes=MOST_BOXES_INLINE).svg


def equation(
    graphs: Sequence[Graph[Op]],
    path: FilePath | None,
    types: Sequence[object],
    reasons: Sequence[str],
    highlights: Sequence[Collection[int]],
    terms: Sequence[Term[Op]],
    **options: Unpack[Style],
) -> Picture:
    _require_path(path)
    chosen = _options(options)
    if len(graphs) < 2:
        raise CospanError("an equation has two diagrams or more")
    if isinstance(reasons, str) or len(reasons) >= len(graphs):
        raise CospanError(f"reasons= takes a list of texts, one for each of the {len(graphs) - 1} signs")
    if chosen.as_written and any(highlights):
        raise CospanError(
            "highlights= counts the boxes of a graph: with as_written=, name them in highlight="
        )
    reader, picked = Reader(), [*highlights, *[()] * len(graphs)]
    sheets = [
        as_written(term, list(map(as_type, types)), None)
        if chosen.as_written
        else reader.read(checked_if_small(graph, list(map(as_type, types))), set(boxes))
        for graph, term, boxes in zip(graphs, terms, picked)
    ]
    return _saved(Picture(sheets, chosen, reasons=[legible(str(reason)) for reason in reasons]), path)


def diff(
    before: Graph[Op],
    after: Graph[Op],
    path: FilePath | None,
    types: Sequence[object],
    **options: Unpack[Style],
) -> Picture:
    _require_path(path)
    chosen, reader, differ = _options(options), Reader(), Differ()
    if chosen.as_written:
        raise CospanError("draw_diff compares graphs, so it has no as_written=")
    declared = list(map(as_type, types))
    old, new = (reader.read(checked_if_small(graph, declared)) for graph in (before, after))
    sheets = differ.marked(old, new)
    key = {name: colour for name, colour in KEY.items() if colour in differ.used}
    note = "" if key else "No change." if before == after else "They differ only in what is not drawn."
    return _saved(Picture(sheets, chosen, "→", key=key, note=note), path)
