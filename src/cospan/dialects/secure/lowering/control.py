"""Branches and loops whose bodies exchange messages. Each body is a circuit with keys of its own."""

from __future__ import annotations

from collections.abc import Sequence

from cospan.dialects.fixed.lowering import Lowering
from cospan.dialects.secure.circuit import Circuit, Group, reading
from cospan.dialects.secure.lowering.values import Held, Holding, mapped
from cospan.dialects.secure.messages import KEY
from cospan.ir.builder import Value
from cospan.ir.op import Op
from cospan.ir.program import Node, Program, Signature, programs_in
from cospan.types.fixed import Fixed
from cospan.types.placements import Host, Placement, is_secret
from cospan.types.tensors import TensorType, i64


class CircuitLowering(Lowering):
    """A lowering into one circuit. Each body with messages gets another of its kind."""

    def __init__(self, circuit: Circuit, floats: Fixed) -> None:
        super().__init__(circuit)
        self.circuit, self.holding = circuit, Holding(circuit, floats)
        self.params: dict[str, Held] = {}


def _flag_type(program: Program, node: Node) -> TensorType | None:
    if node.op.kind == "while_loop":
        return node.bodies[0].types[node.bodies[0].outputs[0]]
    return program.types[node.inputs[0]] if node.op.kind == "cond" else None


def is_local(program: Program, node: Node) -> bool:
    """Whether it runs in the clear, with no message."""
    flag = _flag_type(program, node)
    if flag is not None and isinstance(flag.placement, Host):
        return True
    inner = [part for body in node.bodies for part in programs_in(body)]
    if any(step.op.kind == "reveal" for part in inner for step in part.steps):
        return False
    types = [*node.types, *(type for part in inner for type in part.types)]
    secrets: set[Placement] = {type.placement for type in types if is_secret(type.placement)}
    if len(secrets) != 1:
        return not secrets
    return isinstance(next(iter(secrets)), Host) and all(is_secret(type.placement) for type in node.types)


class _Body:
    """A body being lowered. Its inputs are noted in order, with the wires outside that feed them."""

    def __init__(self, outer: CircuitLowering, parties: Group) -> None:
        self.outer = outer
        self.lowering = type(outer)(Circuit(parties), outer.holding.floats)
        self.circuit, self.holding = self.lowering.circuit, self.lowering.holding
        self.circuit.origin, self.circuit.path = outer.circuit.origin, outer.circuit.path
        self.fed: list[tuple[Value, Value]] = []

    def _input(self, source: Value, type: TensorType, holders: Group) -> Value:
        value = self.circuit.held_input(type, holders & self.circuit.parties)
        if source.wire in self.outer.circuit.drifting:
            self.circuit.drifting.add(value.wire)
        self.fed.append((source, value))
        return value

    def carried(self, x: Held, given: TensorType, type: TensorType) -> Held:
        """In the standard form, which the body must give back."""
        sources = self.outer.holding.standard(self.outer.holding.moved(x, given, type.placement), type)
        inputs = [self._input(source, *slot) for source, slot in zip(sources, self.holding.slots(type))]
        return self.holding.assembled(type, iter(inputs))

    def passed(self, x: Held, by_rows: bool = False) -> Held:
        """In the form that it has outside."""

        def enter(source: Value) -> Value:
            type = source.type.with_shape(source.shape[by_rows:])
            value = self._input(source, type, self.outer.circuit.holders[source.wire])
            return value if by_rows or source.known is None else self.circuit.constant(source.known)

        inside: Held = mapped(x, enter)
        return inside

    def run(self, body: Program, args: Sequence[Held], types: Sequence[TensorType]) -> list[Held]:
        results = zip(self.lowering.run(body, args), body.outputs, types)
        return [self.holding.moved(x, body.types[wire], type.placement) for x, wire, type in results]

    def wires(self, results: Sequence[Held], types: Sequence[TensorType]) -> list[Value]:
        return [wire for x, type in zip(results, types) for wire in self.holding.standard(x, type)]

    def finish(self, groups: Sequence[Group], outputs: Sequence[Value]) -> Program:
        inputs = [*map(self.circuit.key, groups), *(value for _, value in self.fed)]
        self.circuit.inputs = [value.wire for value in inputs]
        return self.circuit.finish(outputs, Signature((), ()))


def _fresh_keys(circuit: Circuit, groups: Sequence[Group]) -> list[Value]:
    return [circuit.drawn(group, KEY.shape, KEY.dtype) for group in groups]


def lower_control(lowering: CircuitLowering, program: Program, node: Node, args: list[Held]) -> list[Held]:
    flag = _flag_type(program, node)
    parties = (
        lowering.circuit.parties
        if flag is None or flag.placement is None
        else frozenset(flag.placement.parties)
    )
    if node.op.kind == "cond":
        return _cond(lowering, node, args, parties)
    body, count = _Body(lowering, parties), node.op["carries"]
    given = [program.types[wire] for wire in node.inputs]
    if flag is None:
        carries = list(map(body.carried, args[:count], given, node.types[:count]))
        return _scan(body, node, carries, args[count:], given[count])
    # The test runs before the loop and at the end of each trip, and its result is carried.
    test, step = node.bodies
    start = [lowering.holding.moved(x, old, new.placement) for x, old, new in zip(args, given, node.types)]
    types = [flag, *node.types]
    carries = list(map(body.carried, [*lowering.run(test, [*start, *args[count:]]), *start], types, types))
    rest = [body.passed(arg) for arg in args[count:]]
    results = body.run(step, [*carries[1:], *rest], node.types)
    outputs = body.wires([*body.lowering.run(test, [*results, *rest]), *results], types)
    return _loop(body, node, outputs, types, {"carries": len(outputs)})[1:]


def _scan(body: _Body, node: Node, carries: list[Held], others: list[Held], first: TensorType) -> list[Held]:
    carried, sequences = len(body.fed), node.op["sequences"]
    # A party that holds none of the sequences must still know how many trips there are.
    counter = body.outer.circuit.arange(first.shape[0])
    body._input(counter, TensorType(i64, ()), body.circuit.parties)
    rows = [body.passed(arg, by_rows=True) for arg in others[:sequences]]
    attrs = {"carries": carried, "sequences": len(body.fed) - carried, "reverse": node.op["reverse"]}
    args = [*carries, *rows, *map(body.passed, others[sequences:])]
    types = [type.with_shape(type.shape[k >= len(carries) :]) for k, type in enumerate(node.types)]
    return _loop(body, node, body.wires(body.run(node.bodies[0], args, types), types), node.types, attrs)


def _loop(
    body: _Body, node: Node, outputs: list[Value], types: Sequence[TensorType], attrs: dict[str, int]
) -> list[Held]:
    """Keys are carried too: each trip draws those of the next, so no stream is used twice."""
    groups, outer = list(body.circuit.keys), body.outer.circuit
    inner = body.finish(groups, [*_fresh_keys(body.circuit, groups), *outputs])
    inputs = [*_fresh_keys(outer, groups), *(source for source, _ in body.fed)]
    attrs = attrs | {"carries": attrs["carries"] + len(groups), "keys": len(groups)}
    tests = [reading([value.type for value in inputs], len(groups))] if node.op.kind == "while_loop" else []
    return _appended(node, attrs, inputs, [body], [*tests, inner], types, groups)


def _cond(lowering: CircuitLowering, node: Node, args: list[Held], parties: Group) -> list[Held]:
    flag = args[0]
    assert isinstance(flag, Value)
    bodies = [_Body(lowering, parties) for _ in node.bodies]
    outputs = [
        body.wires(body.run(branch, [body.passed(arg) for arg in args[1:]], node.types), node.types)
        for body, branch in zip(bodies, node.bodies)
    ]
    groups = list(dict.fromkeys(group for body in bodies for group in body.circuit.keys))
    programs = [body.finish(groups, wires) for body, wires in zip(bodies, outputs)]
    keys = _fresh_keys(lowering.circuit, groups)
    inputs = [lowering.circuit.agreed(flag), *keys, *(source for source, _ in bodies[0].fed)]
    return _appended(node, {}, inputs, bodies, programs, node.types, [])


def _appended(
    node: Node,
    attrs: dict[str, int],
    inputs: list[Value],
    bodies: list[_Body],
    programs: list[Program],
    types: Sequence[TensorType],
    groups: list[Group],
) -> list[Held]:
    outer, holding = bodies[0].outer.circuit, bodies[0].holding
    slots = [*((KEY, group) for group in groups), *(slot for type in types for slot in holding.slots(type))]
    op = Op(node.op.operation, len(inputs), len(slots), attrs)
    wires = outer.append_held(
        op, inputs, [type for type, _ in slots], [group for _, group in slots], tuple(programs)
    )
    outer.inner[outer.steps[-1]] = tuple(body.circuit for body in bodies)
    results = iter(wires[len(groups) :])
    return [holding.assembled(type, results) for type in types]
