"""Giving each layer its prefix: those without a name are numbered in order of first use."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cospan.check.parameters import loads_of
from cospan.graph.hypergraph import Graph
from cospan.ir.attributes import relabelled
from cospan.ir.op import Op, distinct_ops
from cospan.ir.traits import Trait
from cospan.support.caches import memoized
from cospan.support.errors import CheckError, Origin, place

Paths = frozenset[str]


class Identity(bytes):
    """Tells one layer object from all others, those of other processes too."""

    description = ""
    """The call that made the layer, if it is known."""

    @cached_property
    def homes(self) -> dict[tuple[str | None, Paths], set[Paths]]:
        """By the layer's name and all the paths of a model that was initialised, its prefixes in that."""
        return {}


@dataclass(frozen=True, eq=False)
class Named:
    """A layer in its scope. `name` is the prefix that it came with, if any."""

    identity: Identity
    name: str | None
    stem: str
    prefix: str
    body: Graph[Op]

    def may_be(self, part: str) -> bool:
        """Whether its paths could start with this part, in some model."""
        if self.name is None:
            return re.fullmatch(rf"{re.escape(self.stem)}_\d+", part) is not None
        return part == self.name.partition(".")[0]


class NamedGraph(Graph[Op]):
    """A graph whose layers have been given their prefixes, with what naming found out."""

    source: Graph[Op]
    layers: Sequence[Named] = ()
    clash: tuple[str, Origin | None] | None = None
    """The cause and the origin of the error, if two layers have one parameter."""


Prefixes = tuple[tuple[tuple[Identity, str | None], str], ...]
"""For some layers, known by identity and name, the prefixes that they are to get."""


def layers_of(graph: Graph[Op]) -> Sequence[Named]:
    return graph.layers if isinstance(graph, NamedGraph) else ()


@memoized
def contains(graph: Graph[Op], test: Callable[[Op], bool]) -> bool:
    """Whether any box at any depth passes the test. The answer is kept by the test, so pass no lambda."""
    return any(
        test(op) or any(contains(body, test) for body in op.graphs.values()) for op in distinct_ops(graph)
    )


def is_free(op: Op) -> bool:
    """Whether it is a `cs.Box`, which has no meaning."""
    return op.kind == "box"


def _is_layer(op: Op) -> bool:
    return op.kind == "call" and op["layer"] is not None


def _has_own_names(op: Op) -> bool:
    if op.kind == "call":
        return op["layer"] is not None or op["prefix"] is not None
    return op.has(Trait.OWN_PARAMS)


def name_layers(graph: Graph[Op]) -> Graph[Op]:
    """The graph in which paths alone tell layers apart. It is what is compared, saved and checked."""
    return named_as(graph, ()) if contains(graph, _is_layer) else graph


@memoized
def named_as(graph: Graph[Op], prefixes: Prefixes) -> NamedGraph:
    """As `name_layers`, but some layers get these prefixes instead."""
    scope = _Scope(graph, dict(prefixes))
    new = scope.rename(graph)
    named = NamedGraph(
        new.wire_count, new.boxes, new.inputs, new.outputs, new.wire_labels, new.wire_names, new.is_ordered
    )
    named.source, named.clash = graph, scope.clash
    named.layers = () if prefixes else list(scope.named.values())
    return named


def closed_layers(op: Op) -> tuple[Named, ...]:
    """The layers in boxes such as `open_params`. Equal boxes with other layers may read other fields."""
    found: list[Named] = []
    for body in op.graphs.values():
        found += layers_of(body) if op.has(Trait.OWN_PARAMS) else ()
        found += closed_layers_in(body)
    return tuple(found)


@memoized
def closed_layers_in(graph: Graph[Op]) -> tuple[Named, ...]:
    return tuple(
        dict.fromkeys(layer for op in distinct_ops(graph) if op.graphs for layer in closed_layers(op))
    )


def new_identity() -> Identity:
    return Identity(os.urandom(12))


def as_new_layers(named: Graph[Op]) -> Graph[Op]:
    """Makes the layers of a loaded graph objects of their own, which no other layer may share a path with."""
    identity = new_identity()
    seen: dict[int, Graph[Op]] = {}

    def marked(op: Op) -> Op:
        if _has_own_names(op):
            return op.replace(layer=(identity, "")) if op.kind == "call" else op
        for body in op.graphs.values():
            if id(body) not in seen:
                seen[id(body)] = relabelled(body, marked)
        return op.map_graphs(lambda body: seen[id(body)])

    return relabelled(named, marked)


def with_new_identities(graph: Graph[Op], renewed: dict[Any, Any]) -> Graph[Op]:
    """A copy of each layer object. `renewed` has what the identities and the graphs met so far became."""

    def copied(op: Op) -> Op:
        attrs: dict[str, Any] = {name: with_new_identities(body, renewed) for name, body in op.graphs.items()}
        if _is_layer(op):
            identity, stem = op["layer"]
            attrs["layer"] = renewed.setdefault(identity, new_identity()), stem
            renewed[identity].description = identity.description
        return op.replace(**attrs) if attrs else op

    if not contains(graph, _is_layer):
        return graph
    if id(graph) not in renewed:
        renewed[id(graph)] = relabelled(graph, copied)
    result: Graph[Op] = renewed[id(graph)]
    return result


def require_distinct_layers(named: Graph[Op]) -> None:
    if isinstance(named, NamedGraph) and named.clash:
        raise CheckError(*named.clash)


class _Scope:
    """One set of names: a graph, and the bodies in it that have no prefix of their own."""

    def __init__(self, graph: Graph[Op], chosen: Mapping[tuple[Identity, str | None], str]) -> None:
        self.named: dict[tuple[Identity, str], Named] = {}
        self.clash: tuple[str, Origin | None] | None = None
        self.renamed: dict[int, Graph[Op]] = {}
        self.layers: dict[int, Op] = {}
        uses = list(self.walk(graph, set()))
        taken = {str(op.attrs.get("prefix") or op.attrs.get("path")).partition(".")[0] for op, _ in uses}
        counters: dict[str, Iterator[int]] = {}
        # An edit may have fixed the number of a layer at one of its uses, which then holds for all.
        prefixes: dict[object, str] = {
            op["layer"][0]: op["prefix"]
            for op, _ in uses
            if _is_layer(op) and op["layer"][1] and op["prefix"]
        }
        owners: dict[str, tuple[object, Origin | None]] = {}
        for op, origin in uses:
            if id(op) in self.layers or op.kind == "load":
                continue
            bodies = {name: name_layers(body) for name, body in op.graphs.items()}
            for body in bodies.values():
                self.clash = self.clash or (body.clash if isinstance(body, NamedGraph) else None)
            if not _is_layer(op):
                self.layers[id(op)] = op.replace(**bodies)
                continue
            identity, stem = op["layer"]
            if op["prefix"] is None and identity not in prefixes:
                numbers = counters.setdefault(stem, itertools.count())
                prefixes[identity] = next(name for n in numbers if (name := f"{stem}_{n}") not in taken)
            prefix = op["prefix"] or prefixes[identity]
            self.named[identity, prefix] = Named(identity, op["prefix"], stem, prefix, bodies["body"])
            prefix = chosen.get((identity, op["prefix"]), prefix)
            self.layers[id(op)] = named = op.replace(**bodies, prefix=prefix, layer=None)
            for path in loads_of(named):
                owner, first = owners.setdefault(path, (identity, origin))
                if owner != identity and not path.startswith("/") and not self.clash:
                    other = f", and the other at {place(first)}" if first else ""
                    cause = f"two different layers have the parameter {path!r}: one is made here{other}"
                    self.clash = f"{cause}; rename one, or use one layer object twice to share it", origin

    def walk(self, graph: Graph[Op], seen: set[int]) -> Iterator[tuple[Op, Origin | None]]:
        seen.add(id(graph))
        for index in graph.use_order:
            op, _, _, origin = graph.boxes[index]
            if op.kind == "load" or _has_own_names(op):
                yield op, origin
            else:
                for body in op.graphs.values():
                    if id(body) not in seen:
                        yield from self.walk(body, seen)

    def rename(self, graph: Graph[Op]) -> Graph[Op]:
        if id(graph) not in self.renamed:
            self.renamed[id(graph)] = relabelled(graph, self.relabel)
        return self.renamed[id(graph)]

    def relabel(self, op: Op) -> Op:
        return self.layers.get(id(op)) or op.map_graphs(self.rename)
