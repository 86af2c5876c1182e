"""Low-rank adapters (LoRA): putting one beside each product with a weight, and finding them again."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

from cospan.check.check import has_deferred
from cospan.check.naming import name_layers
from cospan.check.parameters import loads, loads_of
from cospan.graph.functor import substitute
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.dce import needed
from cospan.ir.op import Op, make_op
from cospan.ir.structure import is_scope, joined_path, mark_op, prefix_inside
from cospan.ir.traits import Trait
from cospan.passes.editing.cutting import part
from cospan.passes.editing.postponing import postponed
from cospan.passes.editing.selection import Level, select
from cospan.passes.rewriting.deferred import traced
from cospan.passes.rewriting.nested import keep_names, survey
from cospan.support.errors import CheckError
from cospan.types.tensors import DType, TensorType, f32, f64

DOWN, UP = "lora_A.weight", "lora_B.weight"
"""The paths of an adapter's two factors under its layer, as in PEFT."""

TABLE_DOWN, TABLE_UP = "lora_embedding_A", "lora_embedding_B"
"""The same for a table of embeddings."""

_PLAIN = ("linear", "matmul", "dot")
"""The products that a `lora` box can stand for."""
_VIEWS = ("transpose", "matrix_transpose", "swapaxes", "reshape", "cast")
_PORTS = {"lora": 1, "lora_weight": 0}
"""Where each kind of adapter has its weight, which its two factors follow."""

_WIRE, _GATHER = mark_op("merged"), make_op("gather")

Size = tuple[int, float]
"""A rank and an alpha."""


def source(graph: Graph[Op], wire: int) -> Graph[Op]:
    """What computes a wire that depends on no input."""
    return part(graph, needed(graph.steps, [wire]), (), [wire])


class _Weight(NamedTuple):
    """An operand of a product that comes from parameters alone, perhaps unpacked or transposed."""

    box: int
    port: int
    source: Graph[Op]
    axes: int = 2
    """Any axes before these make it a stack of weights, as of layers or experts."""

    @property
    def path(self) -> str:
        return next(iter(loads(self.source)))


def _axes(op: Op, port: int) -> int:
    """If a box multiplies by this operand, or looks rows up in it: the axes of one such weight. Else 0."""
    if found := re.fullmatch(r"conv(?:_transpose)?(\d)d", op.kind):
        return 2 + int(found[1]) if port < 2 else 0
    ports = 2 if op.kind in ("linear", "lora") else op.inputs if op.has(Trait.CONTRACTS) else 0
    if port < (1 if op.has(Trait.LOOKS_UP) else ports):
        return 2
    for body in op.graphs.values() if port >= op.attrs.get("carries", 0) else ():
        views = set(body.inputs[port - (op.kind == "cond") :][:1]) if body.is_function else set()
        for inner, inputs, outputs, _ in body.steps if views else ():
            if (inner.has(Trait.CUTS) or inner.kind in _VIEWS) and inputs[0] in views and not inputs[1:]:
                views.update(outputs)
            elif axes := max((_axes(inner, at) for at, x in enumerate(inputs) if x in views), default=0):
                return axes
    return 0


def _weights(graph: Graph[Op]) -> Iterator[_Weight]:
    varying = set(graph.inputs)
    for index in graph.order:
        op, inputs, outputs, _ = graph.boxes[index]
        if varying.isdisjoint(inputs):
            continue
        varying.update(outputs)
        for port, wire in enumerate(inputs):
            if wire not in varying and (axes := _axes(op, port)) and loads(made := source(graph, wire)):
                yield _uncut(graph, wire) or _Weight(index, port, made, axes)


def _uncut(graph: Graph[Op], wire: int) -> _Weight | None:
    """A matrix that is cut into several, as attention's `in_proj_weight` is, has one adapter for all."""
    load, *rest = needed(graph.steps, [wire])
    is_matrix = len(getattr(load.label.attrs.get("type"), "shape", ())) == 2
    if is_matrix and rest and rest[0].label.has(Trait.CUTS) and load.label["type"].dtype.is_float:
        return _Weight(graph.boxes.index(rest[0]), 0, source(graph, load.outputs[0]))
    return None


def _shape(weight: _Weight, op: Op) -> tuple[tuple[int, ...], DType] | None:
    """The shape of a weight that can have an adapter, and the dtype of that. A half's adapter is f32."""
    type = survey(weight.source, ()).outputs[0]
    if not isinstance(type, TensorType) or type.is_generic or not all(isinstance(n, int) for n in type.shape):
        if op.graphs or op.has(Trait.LOOKS_UP):
            return None
        raise CheckError(
            f"an adapter needs the shape of {weight.path!r}: give its Load a type with known sizes"
        )
    shape = cast(tuple[int, ...], type.shape)
    may_stack = op.graphs or op.kind == "matmul" or op.has(Trait.LOOKS_UP)
    if len(shape) < weight.axes or (len(shape) > weight.axes and not may_stack):
        return None
    if op.has(Trait.LOOKS_UP) and not type.dtype.is_float:
        return None
    return shape, f64 if type.dtype is f64 else f32


class _Around(NamedTuple):
    """Where a graph lies: under which prefixes, and under which further names that are no prefix."""

    prefix: str = ""
    names: str = ""
    is_layer: bool = False

    def inside(self, op: Op) -> _Around:
        """Takes a box of the named graph."""
        if op.kind != "call" or is_scope(op):
            return self._replace(is_layer=False)
        if op["prefix"]:
            return _Around(joined_path(self.prefix, op["prefix"]), "", True)
        return _Around(self.prefix, joined_path(self.names, op.name.strip("/")), True)

    def full(self, path: str) -> str:
        return joined_path(self.prefix, path).removeprefix("/").removesuffix(".")

    def stem(self, path: str, is_alone: bool) -> str:
        """What the paths of the adapter of a weight start with: that of its layer, where it has one."""
        is_borrowed = path.startswith("/") or bool(self.names and "." in path)
        if not is_borrowed and (found := re.fullmatch(r"(?:(.*)[._])?weight", path)):
            return found[1] or ""
        own, names = f"{path.removeprefix('/')}_adapter", self.names if is_borrowed else ""
        return names if is_alone and self.is_layer and names == self.names else joined_path(names, own)


class _Adapting:
    """`size(the patterns that choose a weight, the path of its adapter)` says which it gets, if any."""

    def __init__(self, size: Callable[[tuple[int, ...], str], Size | None]) -> None:
        self.size, self.used = size, set[int]()
        self.owners: dict[str, object] = {}
        self.stacked: dict[str, int] = {}

    def whole(self, graph: Graph[Op], level: Level | None = None) -> Graph[Op]:
        """With no level, all is chosen."""
        return keep_names(
            graph, self.graph(graph, name_layers(graph), level, () if level else (0,), _Around())
        )

    def graph(
        self, graph: Graph[Op], named: Graph[Op], level: Level | None, hits: tuple[int, ...], around: _Around
    ) -> Graph[Op]:
        sites = level.sites if level else {}

        def own_hits(op: Op) -> tuple[int, ...]:
            return sites[id(op)].hits if id(op) in sites else ()

        boxes, count = list(graph.boxes), graph.wire_count
        for index, box in enumerate(graph.boxes):
            op, given = box.label, named.labels[index]
            inner = sites[id(op)].inner if id(op) in sites else {}
            if op.graphs and (hits or id(op) in sites) and loads_of(op):
                bodies = {
                    name: self.graph(
                        body, given[name], inner.get(name), (*hits, *own_hits(op)), around.inside(given)
                    )
                    for name, body in op.graphs.items()
                }
                boxes[index] = box._replace(label=op.with_graphs(bodies))
        weights = list(dict.fromkeys(_weights(graph)))
        for weight in weights:
            op, inputs, outputs, origin = boxes[weight.box]
            chosen = (*hits, *own_hits(op), *itertools.chain(*map(own_hits, weight.source.labels)))
            if not chosen or (found := _shape(weight, op)) is None:
                continue
            stacked = len(found[0]) - weight.axes
            is_table = op == _GATHER and not stacked
            is_plain = is_table or (op.kind in _PLAIN and weight.port == 1 and not stacked)
            is_turned = is_plain and op.kind != "linear"
            use = weight.source, is_turned, is_table
            stem = self.free(around.stem(weight.path, len(weights) == 1), use, around)
            self.stacked[around.full(stem)] = stacked
            if (size := self.size(chosen, around.full(stem))) is None:
                continue
            if any(each.kind in _PORTS for each in (op, *weight.source.labels)):
                raise CheckError(
                    f"{around.full(stem)!r} has an adapter already: merge it first, with nn.merge_lora"
                )
            self.used.update(chosen)
            (shape, dtype), (rank, alpha) = found, size
            stack, shape = shape[:stacked], shape[stacked:]
            out, *features = shape[::-1] if is_turned else shape
            starts = {DOWN: ("uniform", max(math.prod(features), 1) ** -0.5), UP: ("constant", 0.0)}
            starts = {TABLE_DOWN: starts[UP], TABLE_UP: ("normal", 1.0)} if is_table else starts
            factors = zip(starts.items(), ((rank, *features), (out, rank, *[1] * len(features[1:]))))
            for wire, ((name, init), sizes) in enumerate(factors, count):
                path, type = joined_path(stem, name), TensorType(dtype, (*stack, *sizes))
                boxes.append(
                    Step(make_op("load", path=path, type=type, init=init, any_float=True), (), (wire,))
                )
            down, up, count = count, count + 1, count + 2
            if is_plain:
                op = make_op("lora", len(inputs) + 2, product=op.kind, alpha=alpha)
                inputs = (*(inputs[::-1] if is_table else inputs[:2]), down, up, *inputs[2:])
            else:
                added = make_op("lora_weight", alpha=alpha, stacked=stacked)
                boxes.append(Step(added, (inputs[weight.port], down, up), (count,)))
                inputs, count = (*inputs[: weight.port], count, *inputs[weight.port + 1 :]), count + 1
            boxes[weight.box] = Step(op, inputs, outputs, origin)
        if count == graph.wire_count and all(new.label is old.label for new, old in zip(boxes, graph.boxes)):
            return graph
        return Graph(count, boxes, graph.inputs, graph.outputs, None, dict(graph.wire_names))

    def free(self, stem: str, use: object, around: _Around) -> str:
        """The uses of one weight in one way share an adapter, and no others do."""
        stems = itertools.chain([stem], (f"{stem or 'adapter'}_{n}" for n in itertools.count(1)))
        return next(s for s in stems if self.owners.setdefault(around.full(s), use) == use)


def with_adapters(graph: Graph[Op], sizes: Mapping[str, Size]) -> Graph[Op]:
    """An adapter on each weight that is multiplied by at these patterns. The last pattern counts."""
    graph, patterns = traced(graph), list(sizes)
    level, adapting = (
        select(graph, patterns, marks=False),
        _Adapting(lambda hits, _: sizes[patterns[max(hits)]]),
    )
    result = adapting.whole(graph, level)
    if level.waits or _chooses_waiting(level):
        counts = len(graph.inputs), len(graph.outputs)
        return postponed("lora", graph, lambda whole: with_adapters(whole, sizes), result, *counts)
    for at, pattern in enumerate(patterns):
        if at not in adapting.used:
            raise CheckError(f"nothing at {pattern!r} multiplies by a weight, so it can have no adapter")
    return result


def with_adapters_at(graph: Graph[Op], sizes: Mapping[str, Size]) -> Graph[Op]:
    """As `with_adapters`, given the very paths of the adapters."""
    return _Adapting(lambda _, path: sizes.get(path)).whole(graph)


def adaptable(graph: Graph[Op]) -> dict[str, int]:
    """The path of each adapter that the graph could have, and how many axes it would be stacked on."""
    (adapting := _Adapting(lambda hits, path: None)).whole(graph)
    return adapting.stacked


def _chooses_waiting(level: Level) -> bool:
    return any(
        any(
            map(has_deferred, site.op.graphs.values())
            if site.hits
            else map(_chooses_waiting, site.inner.values())
        )
        for site in level.sites.values()
    )


class Adapter(NamedTuple):
    """One use of an adapter. The graphs give its weight and its factors, under `prefix`."""

    op: Op
    prefix: str
    weight: Graph[Op]
    down: Graph[Op]
    up: Graph[Op]

    @property
    def stem(self) -> str:
        """The path of its layer, relative to the prefix."""
        return next(iter(loads(self.down))).removesuffix(self.names[0]).removesuffix(".")

    @property
    def names(self) -> tuple[str, str]:
        return (TABLE_DOWN, TABLE_UP) if self.op.attrs.get("product") == "gather" else (DOWN, UP)

    @property
    def stacked(self) -> int:
        return int(self.op.attrs.get("stacked", 0))

    def full(self, path: str) -> str:
        return _Around(self.prefix).full(path)

    @property
    def is_transposed(self) -> bool:
        """Whether its weight comes as `[in, out]`."""
        return self.op.kind == "lora" and self.op["product"] != "linear"


def without_adapters(
    graph: Graph[Op], named: Graph[Op], merged: Callable[[Adapter], Op | None], prefix: str = ""
) -> Graph[Op]:
    """The graph with plain products again. `merged` gives the load of a new weight, or None for the old."""
    steps, dropped, count = list[Step[Op]](), set[int](), graph.wire_count
    for index in graph.order:
        (op, inputs, outputs, origin), given = graph.boxes[index], named.labels[index]
        if op.kind in _PORTS:
            port = _PORTS[op.kind]
            load = merged(Adapter(op, prefix, *(source(named, wire) for wire in inputs[port : port + 3])))
            dropped.update(inputs[port : port + 3])
            weight = inputs[port]
            if load is not None:
                weight, count = count, count + 1
                steps.append(Step(load, (), (weight,)))
            if op.kind == "lora":
                op, inputs = make_op(op["product"], len(inputs) - 2), (inputs[0], weight, *inputs[4:])
                inputs = inputs[::-1] if op == _GATHER else inputs
            else:
                op, inputs = _WIRE, (weight,)
        elif op.graphs and loads_of(op):
            inner = prefix_inside(given, prefix)
            op = op.with_graphs(
                {name: without_adapters(op[name], given[name], merged, inner) for name in op.graphs}
            )
        steps.append(Step(op, inputs, outputs, origin))
    if not dropped and all(step.label is box.label for step, box in zip(steps, graph.steps)):
        return graph
    spare = set(map(id, needed(steps, dropped)))
    whole = part(
        graph, needed(steps, graph.outputs, lambda step: id(step) not in spare), graph.inputs, graph.outputs
    )
    return substitute(whole, lambda _, box: _WIRE["body"] if box.label is _WIRE else None)
