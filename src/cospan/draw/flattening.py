"""Look through the boxes that a reader should not see: declarations of types, and transformations.

Each wire and box keeps a key, the indices of the boxes that lead to it, by which a run's values are found.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

from cospan.check.check import check
from cospan.check.checked import Checked, Failure, Typing
from cospan.check.checker import unknown
from cospan.check.inference import declared_inputs
from cospan.frontend.tracing import trace_graph
from cospan.graph.gluing import Gluing
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Macro, Op, Primitive, distinct_ops
from cospan.ir.structure import BODIES, is_scope, prefix_inside
from cospan.passes.derivatives.halves import GradientGraph
from cospan.support.caches import memoized
from cospan.types.patterns import is_generic
from cospan.types.tensors import UNKNOWN, TensorType, Type, i64, u64

MOST_CHECKED = 20_000
"""A diagram with more distinct boxes is drawn without being checked."""
_SMALL_BODY = 12
_COUNTERS = {(TensorType(dtype, ()),) for dtype in (i64, u64)}


class Item(NamedTuple):
    """A box in sight."""

    op: Op
    """As it was written, where `typing.op` is in normal form."""
    typing: Typing
    failure: Failure | None
    prefix: str
    """Of its parameters, from the boxes that were looked through."""
    key: str
    number: int
    """Its place in `Diagram.boxes`."""
    checked: Checked
    position: int
    """The graph that it is in, and its place there."""
    backward: bool = False
    """It is in the backward half of a derivative."""


@dataclass(slots=True)
class Flat:
    """A checked graph whose boxes are all in sight, in SSA order if it is a function."""

    steps: list[Step[Item]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    is_function: bool
    types: dict[int, Type] = field(default_factory=dict)
    keys: dict[int, str] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    misfits: dict[int, Type] = field(default_factory=dict)


def path_key(where: Sequence[int]) -> str:
    return "".join(f"{index}/" for index in where)


def wire_key(path: str, wire: int) -> str:
    return f"{path}w{wire}"


def _is_quick_to_check(graph: Graph[Op], types: Sequence[Type]) -> bool:
    count, seen, pending = 0, {id(graph)}, [graph]
    while pending:
        count += len((part := pending.pop()).boxes)
        if count > MOST_CHECKED:
            return False
        for op in distinct_ops(part):
            pending += [body for body in op.graphs.values() if id(body) not in seen]
            seen.update(map(id, op.graphs.values()))
    # Inference goes over the graph again for each thing that it learns about an input.
    inferred = sum(map(is_generic, types or [type for type, _ in declared_inputs(graph)]))
    return inferred * (count + len(graph.inputs)) <= 5 * MOST_CHECKED


def checked_if_small(
    graph: Graph[Op], types: Sequence[Type] = (), params: Mapping[str, Any] | None = None
) -> Checked:
    """As much as a quick check can tell."""
    if _is_quick_to_check(graph, types):
        return check(graph, types, params, tolerant=True)
    given = dict(zip(graph.inputs, types))
    typings = {id(op): unknown(op) for op in distinct_ops(graph)}
    wires = [given.get(wire, UNKNOWN) for wire in range(graph.wire_count)]
    return Checked(graph, wires, [typings[id(op)] for op in graph.labels], {}, ())


@memoized
def _checked_alone(graph: Graph[Op]) -> Checked:
    return checked_if_small(graph)


@lru_cache(256)
def _decomposed(op: Op, operand: Type) -> Checked:
    """Unpacking is a primitive so that native code finds it whole, but it opens as any definition does."""
    assert isinstance(op.operation, Primitive) and op.operation.decompose
    return check(
        trace_graph(partial(op.operation.decompose, **op.attrs), [operand], definition=True), [operand]
    )


def bodies_of(typing: Typing) -> tuple[Checked, ...]:
    """What is inside a box, even one that the checker did not reach."""
    if typing.inner or typing.op.kind not in BODIES:
        return typing.inner
    return tuple(_checked_alone(typing.op[name]) for name in BODIES[typing.op.kind])


def only_operation(body: Checked) -> Op | None:
    """The one operation that a layer applies to its inputs and parameters, if it has just one."""
    if len(body.typings) > _SMALL_BODY:
        return None
    found = [typing for typing in body.typings if typing.op.inputs and typing.op.kind != "with_rank"]
    if len(found) > 1:  # In training, a layer also counts its draws or its batches.
        found = [typing for typing in found if typing.outputs not in _COUNTERS]
    if len(found) != 1:
        return None
    if is_scope(found[0].op):
        return only_operation(bodies_of(found[0])[0])
    return None if found[0].op.graphs else found[0].op


def is_basic(typing: Typing) -> bool:
    """Whether a box is the library's, or a layer of one operation or of a few on its own parameters."""
    if typing.op.kind != "call":
        return isinstance(typing.op.operation, Macro) or typing.op.kind == "dequantize"
    boxes = typing.op["body"].boxes
    if len(boxes) == 1 and is_scope(boxes[0].label):
        boxes = boxes[0].label["body"].boxes
    if len(boxes) > _SMALL_BODY or any(box.label.graphs for box in boxes):
        return False
    steps = [box.label.kind for box in boxes if box.inputs]
    has_loads = any(box.label.kind == "load" for box in boxes)
    return len(steps) <= 3 if has_loads else len(steps) == 1 and steps != ["box"]


class _Flattener:
    def __init__(self, opens_macros: bool) -> None:
        self.opens_macros = opens_macros
        self.gluing: Gluing[Item] = Gluing()
        self.facts: list[tuple[int, Type, str, str]] = []
        self.misfits: dict[int, Type] = {}
        self.entered: set[Checked] = set()
        self.repeated = self.count = 0
        self.is_ordered = True
        self.is_backward = False

    def looks_through(self, typing: Typing, failure: Failure | None, within_macro: bool) -> bool:
        op = typing.op
        if isinstance(op.operation, Macro):
            if not typing.inner or not (op.graphs or (self.opens_macros and not within_macro)):
                return False
        elif not is_scope(op):
            return False
        body = bodies_of(typing)[0]
        if failure and not body.failures:
            return False
        # Scopes that each hold the last one twice would grow without bound.
        self.repeated += len(body.typings) * (body in self.entered)
        self.entered.add(body)
        return self.repeated <= MOST_CHECKED

    def place(self, checked: Checked, path: str, prefix: str, number: int | None) -> range:
        """Adds a graph on new wires. Inside a macro, every box has the macro's `number`."""
        graph = checked.graph
        wires = self.gluing.fresh(graph.wire_count)
        self.is_ordered &= graph.is_ordered
        was_backward, turn = (
            self.is_backward,
            graph.forward_boxes if isinstance(graph, GradientGraph) else len(graph.boxes),
        )
        self.misfits.update({wires[own]: type for own, type in checked.misfits.items()})
        for own, type in enumerate(checked.types):
            self.facts.append((wires[own], type, wire_key(path, own), graph.wire_names.get(own, "")))
        for index, ((op, reads, writes, origin), typing) in enumerate(zip(graph.boxes, checked.typings)):
            self.is_backward = was_backward or index >= turn
            failure, key = checked.failures.get(index), f"{path}{index}/"
            inputs, outputs = (tuple([wires[wire] for wire in side]) for side in (reads, writes))
            place = self.count if number is None else number
            self.count += number is None and not is_scope(op)
            if not self.looks_through(typing, failure, number is not None):
                if op.kind == "dequantize" and not failure and not is_generic(checked.types[reads[0]]):
                    typing = typing._replace(inner=(_decomposed(typing.op, checked.types[reads[0]]),))
                item = Item(op, typing, failure, prefix, key, place, checked, index, self.is_backward)
                self.gluing.boxes.append(Step(item, inputs, outputs, origin))
                continue
            body, first = bodies_of(typing)[0], len(self.gluing.boxes)
            inner = self.place(body, key, prefix_inside(op, prefix), number if is_scope(op) else place)
            for outside, inside in ((inputs, body.graph.inputs), (outputs, body.graph.outputs)):
                for wire, own in zip(outside, inside):
                    self.gluing.merge(wire, inner[own])
            # The lines inside a library definition are those of whoever expanded it first.
            is_library = not (is_scope(op) or op.graphs)
            self.gluing.boxes[first:] = [
                step._replace(origin=origin) if is_library or not step.origin else step
                for step in self.gluing.boxes[first:]
            ]
        return wires


def flattened(checked: Checked, opens_macros: bool = False) -> Flat:
    """`opens_macros` also looks through the library's definitions, one level deep."""
    flattener = _Flattener(opens_macros)
    wires = flattener.place(checked, "", "", None)
    root = flattener.gluing.root

    def moved(side: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(root, side))

    steps = [Step(item, moved(ins), moved(outs), line) for item, ins, outs, line in flattener.gluing.boxes]
    inputs, outputs = (
        moved([wires[w] for w in side]) for side in (checked.graph.inputs, checked.graph.outputs)
    )
    flat = Flat(steps, inputs, outputs, flattener.is_ordered)
    flat.misfits = {root(wire): type for wire, type in flattener.misfits.items()}
    for wire, type, key, name in flattener.facts:
        if flat.types.get(wire := root(wire), UNKNOWN) is UNKNOWN:
            flat.types[wire], flat.keys[wire] = type, key
        if name:
            flat.names.setdefault(wire, name)
    if not flattener.is_ordered:
        _put_in_order(flat)
    return flat


def _put_in_order(flat: Flat) -> None:
    number = {wire: index for index, wire in enumerate(flat.types)}

    def dense(side: Sequence[int]) -> tuple[int, ...]:
        return tuple([number[wire] for wire in side])

    steps = [Step(0, dense(step.inputs), dense(step.outputs), None) for step in flat.steps]
    graph = Graph(len(number), steps, dense(flat.inputs), dense(flat.outputs))
    if graph.is_function:
        flat.steps, flat.is_function = [flat.steps[index] for index in graph.order], True
