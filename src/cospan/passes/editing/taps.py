"""Leading wires out of the layers at paths, and into them, through every box around them."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op, make_op
from cospan.passes.editing.postponing import postponed
from cospan.passes.editing.selection import Level, Place, Site, places, select
from cospan.passes.rewriting.deferred import traced
from cospan.passes.rewriting.nested import keep_names
from cospan.support.errors import CheckError, counted
from cospan.types.tensors import UNKNOWN

Keys = Iterator[list[str | None]]
"""For each place in turn, the key of each of its results that is wanted."""


def _without_number(pattern: str) -> str:
    return re.sub(r"#\d+$", "", pattern) if isinstance(pattern, str) else pattern


def _selected(graph: Graph[Op], patterns: Sequence[str], verb: str) -> Level:
    if not patterns:
        raise CheckError(f"{verb} needs a path, as in {verb}('h.*')")
    return select(graph, list(map(_without_number, patterns)))


def _keys(level: Level, patterns: Sequence[str], verb: str) -> Keys:
    """A path that has several values, of several uses or results, numbers them: `path#0`, `path#1`."""
    found, totals = list(places(level)), Counter[str]()
    for place in found:
        _require_reachable(place, verb)
        totals[place.path] += _own_results(place)
    numbers = {path: itertools.count() for path in totals}
    keys, used = [], set[int]()
    for place in found:
        path, site = place.path, place.site
        own: list[str | None] = []
        for number in itertools.islice(numbers[path], _own_results(place)):
            hits = [
                at
                for at in site.hits
                if patterns[at].removeprefix(_without_number(patterns[at])) in ("", f"#{number}")
            ]
            used.update(hits)
            own.append(None if not hits else path if totals[path] == 1 else f"{path}#{number}")
        keys.append(own + [None] * (site.op.outputs - len(own)))
    for at, text in enumerate(patterns):
        if at not in used:
            path = next(place.path for place in found if at in place.site.hits)
            raise CheckError(f"cannot {verb} {text!r}: {path} has {counted(totals[path], 'value')}")
    return iter(keys)


def _own_results(place: Place) -> int:
    """How many results a layer has, without those that an earlier tap has led out through it."""

    def is_tapped(port: int) -> bool:
        for level, index in reversed(place.trail):
            graph = level.graph
            wire = graph.boxes[index].outputs[port]
            for op, inputs, _, _ in graph.boxes:
                if op.kind == "record" and wire in inputs:
                    return str(op["names"][inputs.index(wire)]).startswith(f"{place.path}.")
            if wire not in graph.outputs:
                break
            port = len(graph.outputs) - 1 - graph.outputs[::-1].index(wire)
        return False

    count = place.site.op.outputs
    while count > 1 and is_tapped(count - 1):
        count -= 1
    return count


def _require_reachable(place: Place, verb: str) -> None:
    for level, index in place.trail[:-1]:
        if (op := level.graph.labels[index]).kind not in ("call", "scan", "checkpoint"):
            hint = f"{verb} the diagram that {op.name} is given, and pass the values through it"
            raise CheckError(f"cannot {verb} {place.path!r}, which is inside {op.name}: {hint}")


def _rewired(
    graph: Graph[Op],
    count: int,
    boxes: list[Step[Op]],
    inputs: Sequence[int] = (),
    outputs: Sequence[int] = (),
) -> Graph[Op]:
    """A graph with more wires, other boxes, and these further inputs and outputs."""
    labels = graph.wire_labels and (*graph.wire_labels, *[None] * (count - graph.wire_count))
    return Graph(
        count, boxes, (*graph.inputs, *inputs), (*graph.outputs, *outputs), labels, dict(graph.wire_names)
    )


def _with_body(op: Op, body: Graph[Op]) -> Op:
    """A layer or a loop with a body that has more wires, whose types it leaves open."""
    attrs = op.replace(body=body).attrs
    for name, wires in (("declared", body.inputs), ("results", body.outputs)):
        if attrs.get(name) is not None:
            attrs[name] = (*attrs[name], *[UNKNOWN] * (len(wires) - len(attrs[name])))
    return Op(op.operation, len(body.inputs), len(body.outputs), attrs)


def tap(graph: Graph[Op], patterns: Sequence[str]) -> Graph[Op]:
    """The graph with a record of the values at these paths as its last output. A scan stacks its steps'."""
    level = _selected(graph := traced(graph), patterns, "tap")
    if level.waits:
        sizes = len(graph.inputs), len(graph.outputs) + 1
        return postponed("tap", graph, lambda whole: tap(whole, patterns), graph, *sizes)
    wide, names = _tapped(level, _keys(level, patterns, "tap"))
    own, record = len(graph.outputs), wide.wire_count
    box = Step(make_op("record", len(names), names=tuple(names)), wide.outputs[own:], (record,))
    result = _rewired(wide, record + 1, [*wide.boxes, box])
    result.outputs = (*wide.outputs[:own], record)
    return keep_names(graph, result)


def _tapped(level: Level, keys: Keys) -> tuple[Graph[Op], list[str]]:
    graph, seen = level.graph, dict[str, int]()
    boxes, count = list(graph.boxes), graph.wire_count
    for index, site in level:
        box = boxes[index]
        if site.inner:
            body, names = _tapped(site.inner["body"], keys)
            wires = range(count, count := count + len(names))
            boxes[index] = box._replace(label=_with_body(site.op, body), outputs=(*box.outputs, *wires))
            seen.update(zip(names, wires))
        if site.hits:
            seen.update((key, wire) for key, wire in zip(next(keys), box.outputs) if key is not None)
    return _rewired(graph, count, boxes, outputs=list(seen.values())), list(seen)


def patch(graph: Graph[Op], patterns: Sequence[str]) -> Graph[Op]:
    """The graph with a record as its last input, whose fields stand in for the values at these paths."""
    level = _selected(graph := traced(graph), patterns, "patch")
    if level.waits:
        sizes = len(graph.inputs) + 1, len(graph.outputs)
        return postponed("patch", graph, lambda whole: patch(whole, patterns), graph, *sizes)
    result = _Patcher(level.graph).through(level, _keys(level, patterns, "patch")).finish()
    result.wire_names[result.inputs[-1]] = "patches"
    return keep_names(graph, result)


class _Patcher:
    """Writes one graph again, with the record as one more input."""

    def __init__(self, graph: Graph[Op]) -> None:
        self.graph, self.record, self.count = graph, graph.wire_count, graph.wire_count + 1
        self.boxes, self.outputs = list(graph.boxes), graph.outputs
        self.keys: list[str] = []

    def fresh(self) -> int:
        self.count += 1
        return self.count - 1

    def add(self, op: Op, *inputs: int, output: int | None = None) -> int:
        output = self.fresh() if output is None else output
        self.boxes.append(Step(op, inputs, (output,)))
        return output

    def patched(self, old: int, key: str, output: int | None = None) -> int:
        self.keys.append(key)
        return self.add(make_op("patch", path=key), old, self.record, output=output)

    def through(self, level: Level, keys: Keys) -> "_Patcher":
        for index, site in level:
            inner = None
            if site.inner:
                inner = _Patcher(site.inner["body"].graph).through(site.inner["body"], keys)
            own = next(keys) if site.hits else []
            if site.op.kind == "call":  # The patch goes inside, so that the path gives the new value.
                inner = inner or _Patcher(site.op["body"])
                results = zip(inner.outputs, own or itertools.repeat(None))
                inner.outputs = tuple(
                    wire if key is None else inner.patched(wire, key) for wire, key in results
                )
            elif own:
                box = self.boxes[index]
                old = tuple(wire if key is None else self.fresh() for wire, key in zip(box.outputs, own))
                self.boxes[index] = box._replace(outputs=old)
                for key, wire, output in zip(own, old, box.outputs):
                    if key is not None:
                        self.patched(wire, key, output)
            if inner and inner.keys:
                self.feed(index, site, inner)
        return self

    def feed(self, index: int, site: Site, inner: "_Patcher") -> None:
        box, op, body = self.boxes[index], site.op, inner.finish()
        port, record = len(box.inputs), self.record
        self.keys += inner.keys
        if op.kind == "scan":  # Each step takes its row of the values that it needs.
            fields = [self.add(make_op("field", name=key), record) for key in inner.keys]
            record = self.add(make_op("record", len(fields), names=tuple(inner.keys)), *fields)
            port, op = op["carries"] + op["sequences"], op.replace(sequences=op["sequences"] + 1)
            body.inputs = (*body.inputs[:port], body.inputs[-1], *body.inputs[port:-1])
        inputs = (*box.inputs[:port], record, *box.inputs[port:])
        self.boxes[index] = box._replace(label=_with_body(op, body), inputs=inputs)

    def finish(self) -> Graph[Op]:
        result = _rewired(self.graph, self.count, self.boxes, [self.record])
        result.outputs = self.outputs
        return result
