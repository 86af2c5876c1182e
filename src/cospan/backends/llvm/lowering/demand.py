"""Looks ahead at how each wire is used, to tell which are worth keeping in memory, and in what order."""

from collections import defaultdict
from typing import NamedTuple

from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.support.caches import memoized
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size

_SEVERAL = -1
_MARGIN = 64


class Demand(NamedTuple):
    nodes: list[Node]
    """The nodes that some output needs."""
    shared: set[int]
    """Wires that end up in several stages, each of which would compute them again."""
    stored: set[int]
    """Wires that something reads from memory."""
    orders: dict[int, tuple[int, ...]]
    """Wires that are only used transposed, with the order of axes that spares a copy."""
    last: dict[int, int]
    """The position in `nodes` of each wire's last reader. The outputs are read after them all."""
    patches: set[int]
    """Updated slices that are only written back, as the row is in `a[i, j] = x`."""
    reads: dict[int, int]
    """How often each element of a wire is read, where overlapping slices make that more than once."""


def demand_of(program: Program) -> Demand:
    demand = Demand([], set(), set(), {}, {}, set(), {})
    stage: dict[int, int] = {}
    users: dict[int, list[Node | None]] = defaultdict(list)

    def use(wire: int, user: Node | None, ends_in: int) -> None:
        users[wire].append(user)
        stage[wire] = ends_in if stage.get(wire, ends_in) == ends_in else _SEVERAL

    for position, wire in enumerate(program.outputs):
        use(wire, None, len(program.steps) + position)
    for position in reversed(range(len(program.steps))):
        node = program.steps[position]
        if not any(wire in stage for wire in node.outputs):
            continue
        demand.nodes.append(node)
        kind, wire, ends_in = node.op.kind, node.outputs[0], position
        if kind in ("update_slice", "reshape") and len(users[wire]) == 1 and (user := users[wire][0]):
            is_written = user.op.kind == "update_slice" and user.inputs[1] == wire
            if is_written or (user.op.kind == "reshape" and user.outputs[0] in demand.patches):
                demand.patches.add(wire)
        if (reads := _reads(wire, program.types[wire].shape, users[wire], demand.reads)) > 1:
            demand.reads[wire] = reads
        order = _order_wanted(node, wire, users)
        if order is not None:
            demand.orders[wire] = order
            demand.stored.add(wire)
        if node.op.has(Trait.REARRANGES):
            # Rearranging is free, so it is the operand that should be kept.
            ends_in = stage[wire]
            if wire in demand.stored:
                demand.stored.add(node.inputs[0])
        elif node.op.has(Trait.ELEMENTWISE) or kind in ("slice", "gather"):
            if stage[wire] == _SEVERAL:
                demand.shared.add(wire)
                if any(user is None for user in users[wire]):
                    demand.stored.add(wire)
            elif wire not in demand.stored and (reads < 2 or kind in ("slice", "gather")):
                ends_in = stage[wire]
        elif node.bodies or kind == "matmul":
            demand.stored.update(node.inputs)
        for port, operand in enumerate(node.inputs):
            # A scatter takes one index at a time, so they are computed before, in vectors.
            use(operand, node, _SEVERAL if port == 1 and kind == "scatter" else ends_in)
    demand.nodes.reverse()
    demand.last.update((wire, at) for at, node in enumerate(demand.nodes) for wire in node.inputs)
    demand.last.update(dict.fromkeys(program.outputs, len(demand.nodes)))
    return demand


def _reads(wire: int, shape: tuple[Size, ...], users: list[Node | None], known: dict[int, int]) -> int:
    """Users that take no part of it all read an element at the same point, and so count as one."""
    slices = [
        user
        for user in users
        if user and user.op.kind in ("slice", "gather") and user.inputs[0] == wire
        if len(user.types[0].shape) == len(shape)
    ]
    total = int(len(slices) < len(users))
    for user in slices:
        whole, part = shape[user.op["axis"]], user.types[0].shape[user.op["axis"]]
        if decide_at_most(whole - part, whole // 3 if isinstance(whole, int) else _MARGIN):
            total += known.get(user.outputs[0], 1)
    return total


def _order_wanted(node: Node, wire: int, users: dict[int, list[Node | None]]) -> tuple[int, ...] | None:
    if node.op.has(Trait.REARRANGES) or node.op.kind == "slice" or len(users[wire]) != 1:
        return None
    (user,) = users[wire]
    if user is None or user.op.kind != "transpose":
        return None
    axes: tuple[int, ...] = tuple(user.op["axes"])
    last = len(axes) - 1
    if node.op.kind == "matmul" and axes[-1] >= last - 1:
        return axes
    reshaped = any(later and later.op.kind == "reshape" for later in users[user.outputs[0]])
    return axes if reshaped and axes and axes[-1] == last else None


@memoized
def updated_inputs(program: Program) -> list[int | None]:
    """For each output, the port of the input that it is, or that it is an update of."""
    ports: dict[int, int | None] = {wire: port for port, wire in enumerate(program.inputs)}
    for node in program.steps:
        for wire, port in zip(node.outputs, updated_operands(node)):
            ports[wire] = None if port is None else ports.get(node.inputs[port])
    return [ports.get(wire) for wire in program.outputs]


def updated_operands(node: Node) -> list[int | None]:
    """The same for the results of a node. They may stop short."""
    if node.op.kind in ("update_slice", "scatter", "reshape", "guard"):
        return [0]
    if node.op.has(Trait.STEERED):
        sides = zip(*map(updated_inputs, node.bodies))
        return [next((port + 1 for port in ports if port is not None), None) for ports in sides]
    return list(range(node.op["carries"])) if node.op.has(Trait.LOOP) else []
