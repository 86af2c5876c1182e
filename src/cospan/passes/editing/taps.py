"""Leading wires out of the layers at paths, and into them, through every box around them."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op, make_op
from cospan.ir.structure import BODIES
from cospan.ir.traits import Trait
from cospan.passes.editing.postponing import postponed
from cospan.passes.editing.selection import Level, Place, Site, places, select
from cospan.passes.rewriting.deferred import traced
from cospan.passes.rewriting.nested import keep_names
from cospan.support.errors import CheckError, counted
from cospan.types.tensors import UNKNOWN

_REACHED = (*BODIES, "checkpoint", "vmap", "training", "open_params")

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
    found, totals, numbers = list(places(level)), Counter[str](), list[range]()

    def number_all(level: Level, counts: Counter[str]) -> None:
        for _, site in level:
            # Only one branch runs, so both count on from the same numbers.
            sides = [counts.copy() if site.op.kind == "cond" else counts for _ in site.inner]
            for inner, own in zip(site.inner.values(), sides):
                number_all(inner, own)
            for own in sides if site.op.kind == "cond" else ():
                counts |= own
            if site.hits:
                _require_reachable(place := found[len(numbers)], verb)
                numbers.append(range(counts[place.path], counts[place.path] + _own_results(place)))
                counts[place.path] = numbers[-1].stop

    number_all(level, totals)
    keys, used = [], set[int]()
    for place, wanted in zip(found, numbers):
        path, site = place.path, place.site
        own: list[str | None] = []
        for number in wanted:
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
            graph, box = level.graph, level.graph.boxes[index]
            wire = box.outputs[port if level is place.trail[-1][0] else _result_port(box.label, port)]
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
        op = level.graph.labels[index]
        if op.kind == "while_loop" and verb == "tap":
            hint = "how many values it has is not known, so loop with cs.scan, or put the value in the carry"
        elif op.kind not in _REACHED and not op.has(Trait.DIFFERENTIATES):
            hint = f"{verb} the diagram that {op.name} is given, and pass the values through it"
        else:
            continue
        raise CheckError(f"cannot {verb} {place.path!r}, which is inside {op.name}: {hint}")


def _result_port(op: Op, port: int) -> int:
    """Where a box gives this result of its body. `grad` gives the gradients in place of the first."""
    return port + len(op["wrt"]) - 1 if op.kind == "grad" else port


def _inserted(wires: Sequence[int], port: int, more: Sequence[int]) -> tuple[int, ...]:
    return (*wires[:port], *more, *wires[port:])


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


def _with_bodies(op: Op, bodies: Mapping[str, Graph[Op]], inputs: int = 0, outputs: int = 0) -> Op:
    """A box whose bodies have so many more wires, whose types it leaves open. `vmap` maps their rows."""
    attrs: dict[str, Any] = {**op.attrs, **bodies}
    for name, more in (
        ("declared", (UNKNOWN,) * inputs),
        ("results", (UNKNOWN,) * outputs),
        ("in_axes", (0,) * inputs),
        ("out_axes", (0,) * outputs),
        ("aux", outputs),
    ):
        if attrs.get(name) is not None:
            attrs[name] += more
    if outputs and "has_aux" in attrs:
        attrs["has_aux"] = True
    return Op(op.operation, op.inputs + inputs, op.outputs + outputs * (1 + (op.kind == "jvp")), attrs)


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
            bodies, names = _tapped_bodies(site, keys)
            op = _with_bodies(site.op, bodies, outputs=len(names))
            wires = range(count, count := count + op.outputs - site.op.outputs)
            port = _result_port(op, len(next(iter(bodies.values())).outputs) - len(names))
            outputs = *_inserted(box.outputs, port, wires[: len(names)]), *wires[len(names) :]
            boxes[index] = box._replace(label=op, outputs=outputs)
            seen.update(zip(names, wires))
        if site.hits:
            seen.update((key, wire) for key, wire in zip(next(keys), box.outputs) if key is not None)
    return _rewired(graph, count, boxes, outputs=list(seen.values())), list(seen)


def _tapped_bodies(site: Site, keys: Keys) -> tuple[dict[str, Graph[Op]], list[str]]:
    """The branches of a `cond` must have the same keys, and give them in one order."""
    found = {name: _tapped(level, keys) for name, level in site.inner.items()}
    names = list({key: None for _, own in found.values() for key in own})
    for name, old in site.op.graphs.items():
        body, own = found.get(name, (None, []))
        for key in (key for key in names if key not in own):
            hint = "give the other branch a layer or a cs.mark with that path, or tap what cond gives"
            raise CheckError(f"cannot tap {key!r}, which only one branch inside cond has: {hint}")
        if body is not None:
            wires = dict(zip(own, body.outputs[len(old.outputs) :]))
            body.outputs = (*body.outputs[: len(old.outputs)], *map(wires.__getitem__, names))
    return {name: body for name, (body, _) in found.items()}, names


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
            inners = {name: _Patcher(body.graph).through(body, keys) for name, body in site.inner.items()}
            own = next(keys) if site.hits else []
            if site.op.kind == "call":  # The patch goes inside, so that the path gives the new value.
                inner = inners.setdefault("body", _Patcher(site.op["body"]))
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
            if any(each.keys for each in inners.values()):
                self.feed(index, site.op, inners)
        return self

    def feed(self, index: int, op: Op, inners: Mapping[str, "_Patcher"]) -> None:
        bodies = {name: inners.get(name, _Patcher(graph)).finish() for name, graph in op.graphs.items()}
        keys, record = list({key: None for inner in inners.values() for key in inner.keys}), self.record
        body = next(iter(bodies.values()))
        port = len(body.inputs) - 1 + (op.has(Trait.STEERED) or op.kind == "open_params")
        self.keys += keys
        if op.kind in ("scan", "vmap"):  # Each step, or each row, takes its row of the values that it needs.
            fields = [self.add(make_op("field", name=key), record) for key in keys]
            record = self.add(make_op("record", len(fields), names=tuple(keys)), *fields)
        if op.kind == "scan":
            port, op = op["carries"] + op["sequences"], op.replace(sequences=op["sequences"] + 1)
            body.inputs = _inserted(body.inputs[:-1], port, body.inputs[-1:])
        inputs = _inserted(self.boxes[index].inputs, port, [record])
        self.boxes[index] = self.boxes[index]._replace(label=_with_bodies(op, bodies, 1), inputs=inputs)

    def finish(self) -> Graph[Op]:
        result = _rewired(self.graph, self.count, self.boxes, [self.record])
        result.outputs = self.outputs
        return result
