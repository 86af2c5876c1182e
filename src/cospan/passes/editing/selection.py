"""Finding the boxes that patterns of paths choose. Equal layers are searched once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from cospan.check.check import check, elaborate, has_deferred
from cospan.check.checker import Checker
from cospan.check.diagnostics import title
from cospan.check.naming import name_layers
from cospan.check.parameters import loads, loads_of
from cospan.check.paths import Match, nearest
from cospan.graph.functor import substitute
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op, distinct_ops
from cospan.ir.structure import is_scope, joined_path, prefix_inside
from cospan.passes.editing.marks import offered, with_marks
from cospan.passes.rewriting.deferred import traced
from cospan.support.caches import memoized
from cospan.support.errors import CheckError
from cospan.types.dims import Dim
from cospan.types.patterns import Bindings, parts
from cospan.types.tensors import DtypeVar, ShapeVar, f32, i64

_MAX_SUGGESTED = 5000
_ATTENTIONS = ("attention", "scaled_dot_product_attention")
DECLARE = "declare the types first, with .typed(...)"


@dataclass(eq=False)
class Site:
    """A box that is chosen, by the patterns numbered in `hits`, or that has such a box in it."""

    op: Op
    named: Op
    """The box with the prefixes that its layers have in the whole."""
    hits: tuple[int, ...]
    inner: dict[str, Level]

    def path(self, around: str) -> str:
        return joined_path(around, title(self.named).removeprefix("/"))

    def inside(self, around: str) -> str:
        """What the paths of the boxes in it start with. Scopes, loops and derivatives add nothing."""
        return self.path(around) if _is_layer(self.op) else around

    def prefix(self, around: str) -> str:
        """What the paths of the parameters in it start with."""
        return prefix_inside(self.named, around)


@dataclass(eq=False)
class Level:
    """A graph, with the marks that were asked of its attention, and its sites by the id of their label."""

    graph: Graph[Op]
    sites: dict[int, Site]
    found: frozenset[int]
    waits: bool
    """Whether a function that is not traced yet could hold more."""

    def __iter__(self) -> Iterator[tuple[int, Site]]:
        """The index of each box that is a site, in the order of the computation."""
        graph = self.graph
        for index in graph.order if graph.is_function else range(len(graph.boxes)):
            if site := self.sites.get(id(graph.labels[index])):
                yield index, site


class _Wanted(NamedTuple):
    """A pattern on its way down. A `loose` one knows a box by any of its names, and may leave levels out."""

    match: Match
    text: str
    loose: bool
    only_layers: bool

    def after(self, op: Op) -> _Wanted:
        names: list[str | None] = [None]
        if self.loose and not is_scope(op):
            names = [title(op), op.name, *([] if op.attrs.get("prefix") else [None])]
        elif _is_layer(op):
            names = [title(op)]
        return self._replace(match=self.match.inside(names))

    def chooses(self, op: Op) -> bool:
        if is_scope(op) or op.kind == "deferred" or (self.only_layers and op.kind != "call"):
            return False
        names = [title(op), op.name] if self.loose else [title(op)]
        return self.match.inside(names).is_whole or (self.loose and self.text in names)


def _is_layer(op: Op) -> bool:
    """An imported attention is no level of its own, so that its marks lie directly under its layer."""
    if op.kind != "call" or is_scope(op):
        return False
    return bool(op["prefix"] or op["layer"] or op.name.lower() not in _ATTENTIONS or loads_of(op))


class _Search:
    def __init__(self, marks: bool) -> None:
        self.marks = marks
        self.done: dict[tuple[int, int, tuple[_Wanted | None, ...]], tuple[Level, Graph[Op]]] = {}

    def level(self, graph: Graph[Op], named: Graph[Op], wanted: tuple[_Wanted | None, ...]) -> Level:
        if (key := (id(graph), id(named), wanted)) not in self.done:
            self.done[key] = self._level(graph, named, wanted), named
        return self.done[key][0]

    def _level(self, graph: Graph[Op], named: Graph[Op], wanted: tuple[_Wanted | None, ...]) -> Level:
        marks = {
            index: with_marks(graph.labels[index], asked)
            for index, names in (offered(named) if self.marks else {}).items()
            if (asked := [n for n in names if any(w and w.match.inside([n]).is_whole for w in wanted)])
        }
        if marks:
            graph, named = (substitute(each, lambda index, _: marks.get(index)) for each in (graph, named))
        sites, found, waits = {}, set[int](), False
        for op, given in {id(op): (op, given) for op, given in zip(graph.labels, named.labels)}.values():
            hits = tuple(at for at, each in enumerate(wanted) if each and each.chooses(given))
            inner = {}
            if op.graphs or op.kind == "deferred":
                further = (
                    None if at in hits else each and each.after(given) for at, each in enumerate(wanted)
                )
                alive = tuple(each if each and each.match.positions else None for each in further)
                if any(alive):
                    inner = {name: self.level(body, given[name], alive) for name, body in op.graphs.items()}
                    waits = waits or op.kind == "deferred" or any(level.waits for level in inner.values())
                    inner = {name: level for name, level in inner.items() if level.found}
            if hits or inner:
                sites[id(op)] = Site(op, given, hits, inner)
                found.update(hits, *(level.found for level in inner.values()))
        return Level(graph, sites, frozenset(found), waits)


def select(graph: Graph[Op], patterns: Sequence[str], anywhere: bool = False, marks: bool = True) -> Level:
    """The outermost boxes that each pattern matches. One that matches none is refused, unless that `waits`.

    A pattern starts at the top, and only if that finds nothing, or `anywhere` is set, at any depth.
    """
    for text in patterns:
        if not isinstance(text, str) or not text.strip("/"):
            raise CheckError(f"a path is a string such as 'h.3.mlp' or 'h.*', not {text!r:.80}")
    named, search = name_layers(graph), _Search(marks)

    def attempt(loose: Sequence[bool]) -> Level:
        wanted = (
            _Wanted(
                Match.start(text, not free), text, free, not anywhere and f".{text}".endswith((".*", "/*"))
            )
            for text, free in zip(patterns, loose)
        )
        return search.level(graph, named, tuple(wanted))

    level = attempt([anywhere] * len(patterns))
    if not anywhere and len(level.found) < len(patterns):
        level = attempt([at not in level.found for at in range(len(patterns))])
    for at, text in enumerate(patterns):
        if at not in level.found and not level.waits:
            known = itertools.islice(_all_paths(named), _MAX_SUGGESTED)
            raise CheckError(f"no box has the path {text!r}{nearest(text, known)}")
    return level


def _all_paths(named: Graph[Op]) -> Iterator[str]:
    """Breadth first, and the layers of each graph before its other boxes."""
    levels = [(named, "")]
    for graph, around in levels:
        for op in sorted(distinct_ops(graph), key=lambda op: op.kind != "call"):
            site = Site(op, op, (), {})
            yield from () if is_scope(op) else [site.path(around)]
            levels += [(body, site.inside(around)) for body in op.graphs.values()]
        yield from (joined_path(around, name) for names in offered(graph).values() for name in names)


class Place(NamedTuple):
    """One use of a chosen box. `trail` has each level down to it, with the index of the box taken there."""

    path: str
    site: Site
    trail: tuple[tuple[Level, int], ...]
    prefix: str
    """What the layers around it put before the paths of its parameters."""


def places(
    level: Level, around: str = "", trail: tuple[tuple[Level, int], ...] = (), prefix: str = ""
) -> Iterator[Place]:
    for index, site in level:
        here = (*trail, (level, index))
        for inner in site.inner.values():
            yield from places(inner, site.inside(around), here, site.prefix(prefix))
        if site.hits:
            yield Place(site.path(around), site, here, prefix)


def visible(graph: Graph[Op], pattern: str) -> list[Place]:
    """The places of a pattern, for what cannot be put off until a waiting function has its types."""
    level = select(graph, [pattern])
    found = list(places(level))
    is_unsure = level.waits and any(map(_may_be_renumbered, found))
    if level.waits and (not found or (is_unsure and _hides_layers(graph))):
        raise CheckError(
            f"cannot look for {pattern!r} while a function waits for its argument types: {DECLARE}"
        )
    return found


@memoized
def _sample(graph: Graph[Op]) -> Graph[Op] | None:
    """The graph traced at the first simple types that it accepts, if any: only to learn its names."""
    inferred = check(graph, tolerant=True).inputs
    variables = {part for type in inferred for part in parts(type)}
    for rank, dtype in itertools.product(range(1, 5), (f32, i64)):
        axes = tuple(Dim(f"axis_{n}") for n in range(rank))
        chosen = Bindings(
            shapes={part: axes for part in variables if isinstance(part, ShapeVar)},
            dtypes={part: dtype for part in variables if isinstance(part, DtypeVar)},
        )
        with suppress(Exception):  # The user's function may refuse a rank in any way.
            whole = elaborate(Checker(draft=True).graph(graph, list(map(chosen.apply, inferred))))
            if not has_deferred(whole):
                return whole
    return None


def _hides_layers(graph: Graph[Op]) -> bool:
    """Whether tracing what waits could change the numbers of the layers that show."""
    whole = _sample(graph)
    return whole is None or loads(name_layers(whole)).keys() != loads(name_layers(graph)).keys()


def _may_be_renumbered(place: Place) -> bool:
    """Whether it is in a layer with no name that comes after a waiting function, which may hold layers."""
    is_late = False
    for level, index in place.trail:
        graph = level.graph
        earlier = (graph.labels[at] for at in graph.use_order[: graph.use_order.index(index)])
        is_late = is_late or any(
            op.kind == "deferred" or (is_scope(op) and has_deferred(op["body"])) for op in earlier
        )
        op = graph.labels[index]
        if op.kind == "call" and (op["layer"] or op["prefix"]):
            if is_late and not op["prefix"]:
                return True
            is_late = False
    return False


def paths(graph: Graph[Op], pattern: str) -> list[str]:
    if has_deferred(graph := traced(graph)):
        graph = _sample(graph) or graph
    return list(dict.fromkeys(place.path for place in visible(graph, pattern)))
