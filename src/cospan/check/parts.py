"""Giving the layers of a part of a model the paths that they have among the whole model's parameters.

Alone, the second `Linear` of a model is `linear_0`, which in the model's parameters is the first. So `init`
notes on each layer where it put that layer's parameters, and a later use of them looks there.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import TypeVar

from cospan.check.naming import Named, NamedGraph, Paths, layers_of, name_layers, named_as
from cospan.check.parameters import loads
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.structure import joined_path
from cospan.support.caches import memoized
from cospan.support.errors import CheckError

V = TypeVar("V")


def _layers(named: Graph[Op]) -> list[Named]:
    """Those at the top that have parameters under their prefix."""
    return [
        layer for layer in layers_of(named) if any(not path.startswith("/") for path in loads(layer.body))
    ]


@memoized
def _paths(named: Graph[Op]) -> Paths:
    return frozenset(path.removeprefix("/") for path in loads(named))


def _places(named: Graph[Op], prefix: str) -> Iterator[tuple[Named, str]]:
    for layer in _layers(named):
        place = joined_path(prefix, layer.prefix)
        yield layer, place
        yield from _places(layer.body, place)


def note_places(named: Graph[Op]) -> None:
    """Tells each layer where it is in this graph, for which parameters are being made."""
    paths, places = _paths(named), dict[tuple[int, str | None], tuple[Named, set[str]]]()
    for layer, place in _places(named, ""):
        places.setdefault((id(layer.identity), layer.name), (layer, set()))[1].add(place)
    for layer, found in places.values():
        layer.identity.homes.setdefault((layer.name, paths), set()).add(frozenset(found))


def relocated(named: Graph[Op], given: Mapping[str, V]) -> dict[str, V]:
    """Parameters by their paths in this graph, though they were made where its layers had other numbers."""
    keys, moves = frozenset(given), dict[str, str]()
    for layer in _layers(named):
        homes = {
            p: found for (name, p), found in layer.identity.homes.items() if name == layer.name and p <= keys
        }
        places = frozenset().union(*homes[max(homes, key=len)]) if homes else ()
        if places and layer.prefix not in places:
            if len(places) > 1:
                raise _ambiguous(layer)
            moves[f"{min(places)}."] = f"{layer.prefix}."
    stays = {key: value for key, value in given.items() if not key.startswith((*moves, *moves.values()))}
    moved = ((key, old) for key in given for old in moves if key.startswith(old))
    return stays | {moves[old] + key.removeprefix(old): given[key] for key, old in moved}


def name_layers_among(graph: Graph[Op], given: Collection[str]) -> Graph[Op]:
    """As `name_layers`, for use with the parameters at these paths."""
    named = name_layers(graph)
    if not given or not (layers := _layers(named)):
        return named
    keys, own = frozenset(map(str, given)), _paths(named)

    @cache
    def others(paths: Paths) -> set[str]:
        return {key.partition(".")[0] for key in keys - paths}

    spare = (others(own) - {layer.prefix for layer in layers}).union(
        *(key.split(".")[1:-1] for key in keys - own)
    )
    fits = cache(keys.issuperset)

    def place_of(layer: Named) -> str:
        homes = {
            paths: options
            for (name, paths), options in layer.identity.homes.items()
            if name == layer.name and fits(paths) and not any(map(layer.may_be, others(paths)))
        }
        homes = {paths: homes[paths] for paths in homes if not any(paths < other for other in homes)}
        options = {places for found in homes.values() for places in found}
        if not options and layer.name is None and any(map(layer.may_be, spare)):
            raise _ambiguous(layer)
        if all(layer.prefix in x for x in options) or any(layer.prefix in x for x in homes.get(own, ())):
            return layer.prefix
        if len(places := frozenset().union(*options)) == 1:
            return min(places)
        if any(key.startswith(f"{layer.prefix}.") for key in keys):
            raise _ambiguous(layer)
        return layer.prefix  # Its parameters are reported as missing.

    places = {layer: place_of(layer) for layer in layers}
    moved = {layer: place for layer, place in places.items() if place != layer.prefix}
    claims = Counter(places.values())
    for layer, place in moved.items():
        if claims[place] > 1:
            raise _ambiguous(layer)
    if not moved:
        return named
    assert isinstance(named, NamedGraph)
    return named_as(
        named.source, tuple(((layer.identity, layer.name), place) for layer, place in moved.items())
    )


def _ambiguous(layer: Named) -> CheckError:
    cause = f"cannot tell which of these parameters belong to the layer that is {layer.prefix} here"
    reason = "they are of another model, in which it may have another path"
    hint = "give the layers names with name=, or pass only this diagram's own parameters"
    return CheckError(f"{cause}: {reason}; {hint}")
