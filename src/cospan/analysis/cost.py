"""The domain of costs: parameters, arithmetic and memory traffic, as polynomials in the dims."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from cospan.check.checked import Checked, Typing
from cospan.frontend.decomposition import can_decompose, decomposition
from cospan.ir.op import Op, Primitive
from cospan.ir.program import Node, Program
from cospan.ops.rules import elements, per_element
from cospan.support.caches import memoized
from cospan.types.dims import Dim, Size, is_ragged, maximum, substitute, total
from cospan.types.patterns import is_generic
from cospan.types.ranges import largest
from cospan.types.tensors import OpaqueType, TensorType, Type, leaf_types

TRIPS = Dim("trips")
"""Stands for the number of times that a `while_loop` goes round, which no type tells."""


@dataclass(frozen=True)
class Cost:
    """What a computation needs.

    `flops` counts one for each element of an elementwise result, be it a sum or an `exp`, and two for a
    multiply-add. `bytes` is what the primitives would read and write if none were fused.
    """

    parameters: Size = 0
    flops: Size = 0
    bytes: Size = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.parameters + other.parameters, self.flops + other.flops, self.bytes + other.bytes)

    def repeated(self, times: Size) -> "Cost":
        return Cost(self.parameters, self.flops * times, self.bytes * times)

    def at(self, sizes: Mapping[str, Size] | None = None, /, **named: Size) -> "Cost":
        """The cost with values for some dims, as in `cost.at(b=32)`."""
        values = {**(sizes or {}), **named}
        return Cost(*(substitute(size, values) for size in (self.parameters, self.flops, self.bytes)))


def _bytes(types: Iterable[TensorType]) -> Size:
    return sum((elements(type) * type.dtype.numpy.itemsize for type in types), start=0)


def _needs_decomposing(op: Op) -> bool:
    return can_decompose(op) and getattr(op.operation, "cost", None) is None


def node_cost(op: Op, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Cost:
    """The cost of a primitive that has no body. One that says nothing of it counts as elementwise."""
    if not isinstance(op.operation, Primitive):
        return Cost(parameters=elements(outputs[0]))
    if _needs_decomposing(op):
        return program_cost(decomposition(op, inputs, outputs))
    flops, touched = (op.operation.cost or per_element)(op, inputs, outputs)
    return Cost(0, flops, _bytes([*inputs, *outputs] if touched is None else touched))


def control_cost(op: Op, bodies: Sequence[Cost], inputs: Sequence[Type]) -> Cost:
    """The cost of a box from those of its bodies: the dearer branch, or every trip of a loop."""
    if op.kind == "cond":
        a, b = bodies
        return Cost(0, maximum(a.flops, b.flops), maximum(a.bytes, b.bytes))
    if op.kind == "while_loop":
        return bodies[0] + sum(bodies, Cost()).repeated(TRIPS)
    work = sum(bodies, Cost())
    if op.kind == "with_size":
        limits = {op["symbol"]: TRIPS if op["limit"] is None else op["limit"]}
        return Cost(0, largest(work.flops, limits), largest(work.bytes, limits))
    if op.kind != "scan":
        return work
    trips, *item = next(leaf for type in inputs[op["carries"] :] for leaf in leaf_types(type)).shape
    if not is_ragged(trips):
        return work.repeated(trips)
    return _of_one_row(work, item[0] if item else 1).repeated(total(trips))


def _of_one_row(work: Cost, batch: Size) -> Cost:
    """A scan along a ragged axis takes the rows of `[j0, b, ...]` one at a time."""
    if isinstance(batch, Dim):
        return work.at({str(batch): 1}) if batch.name and not is_ragged(batch) else work
    return Cost(0, work.flops // max(batch, 1), work.bytes // max(batch, 1))


def step_cost(node: Node, inputs: Sequence[TensorType]) -> Cost:
    if not node.bodies:
        return node_cost(node.op, inputs, node.types)
    return control_cost(node.op, [program_cost(body) for body in node.bodies], inputs)


@memoized
def program_cost(program: Program) -> Cost:
    """Nodes that are alike are priced once, since adding polynomials is slow."""
    counts: Counter[Hashable] = Counter()
    costs: dict[Hashable, Cost] = {}
    for node in program.steps:
        if node.op.kind != "constant":
            operands = [program.types[wire] for wire in node.inputs]
            if (key := (node.op, *operands, *node.types, *node.bodies)) not in costs:
                costs[key] = step_cost(node, operands)
            counts[key] += 1
    return sum((costs[key].repeated(count) for key, count in counts.items()), Cost())


def parameter_count(loads: Mapping[str, Op]) -> Size:
    return sum((elements(load["type"]) for load in loads.values() if _is_known(load["type"])), start=0)


def _is_known(type: Type) -> bool:
    return not is_generic(type) and not isinstance(type, OpaqueType)


class Tally:
    """The work in checked graphs, found once for boxes and bodies that are alike. None is not known."""

    def __init__(self) -> None:
        self._boxes: dict[Hashable, Cost | None] = {}
        self._graphs: dict[Checked, Cost | None] = {}

    def boxes(self, checked: Checked) -> list[Cost | None]:
        found = []
        for box, typing in zip(checked.graph.boxes, checked.typings):
            args = tuple([checked.types[wire] for wire in box.inputs[: typing.op.inputs]])
            if (key := (id(typing), args)) not in self._boxes:
                self._boxes[key] = self._box(typing, args)
            found.append(self._boxes[key])
        return found

    def graph(self, checked: Checked) -> Cost | None:
        if checked not in self._graphs:
            counts = Counter(self.boxes(checked))
            known = (work.repeated(count) for work, count in counts.items() if work is not None)
            self._graphs[checked] = None if None in counts else sum(known, Cost())
        return self._graphs[checked]

    def _box(self, typing: Typing, args: tuple[Type, ...]) -> Cost | None:
        op = typing.op
        if op.kind == "box" or not all(map(_is_known, args + typing.outputs)):
            return None
        if typing.inner:
            bodies = [work for body in typing.inner if (work := self.graph(body)) is not None]
            return control_cost(op, bodies, args) if len(bodies) == len(typing.inner) else None
        results = [type for type in typing.outputs if isinstance(type, TensorType)]
        if not results or getattr(op.operation, "impl", None) is None:
            return Cost()
        operands = [
            type if isinstance(type, TensorType) else TensorType(results[0].dtype, ()) for type in args
        ]
        if _needs_decomposing(op) and typing.operands:
            operands = [
                type.with_dtype(dtype or type.dtype) for type, dtype in zip(operands, typing.operands)
            ]
        return node_cost(op, operands, results)
