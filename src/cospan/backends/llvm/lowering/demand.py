"""Looks ahead at how each wire is used, to tell which are worth keeping in memory, and in what order."""

from collections import defaultdict
from typing import NamedTuple

from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait

_REARRANGING = frozenset({"reshape", "transpose", "broadcast_to"})
"""The changes of layout that read every element of their operand."""
_SEVERAL = -1


class Demand(NamedTuple):
    nodes: list[Node]
    """The nodes that some output needs."""
    shared: set[int]
    """Wires that end up in several stages, each of which would compute them again."""
    stored: set[int]
    """Wires that something reads from memory."""
    orders: dict[int, tuple[int, ...]]
    """Wires that are only used transposed, with the order of axes that spares a copy."""


def demand_of(program: Program) -> Demand:
    demand = Demand([], set(), set(), {})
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
        order = _order_wanted(kind, wire, users)
        if order is not None:
            demand.orders[wire] = order
            demand.stored.add(wire)
        if kind in _REARRANGING:
            # Rearranging is free, so it is the operand that should be kept.
            ends_in = stage[wire]
            if wire in demand.stored:
                demand.stored.add(node.inputs[0])
        elif node.op.has(Trait.ELEMENTWISE) or kind in ("slice", "gather"):
            if stage[wire] == _SEVERAL:
                demand.shared.add(wire)
                if any(user is None for user in users[wire]):
                    demand.stored.add(wire)
            elif wire not in demand.stored:
                ends_in = stage[wire]
        elif node.bodies or kind == "matmul":
            demand.stored.update(node.inputs)
        elif node.op.has(Trait.ARG_REDUCTION):
            ends_in = _SEVERAL
        for port, operand in enumerate(node.inputs):
            # Indices are read twice: to check them, and to follow them.
            use(operand, node, _SEVERAL if port == 1 and kind in ("gather", "scatter") else ends_in)
    demand.nodes.reverse()
    return demand


def _order_wanted(kind: str, wire: int, users: dict[int, list[Node | None]]) -> tuple[int, ...] | None:
    if kind in _REARRANGING or kind == "slice" or len(users[wire]) != 1:
        return None
    (user,) = users[wire]
    if user is None or user.op.kind != "transpose":
        return None
    axes: tuple[int, ...] = tuple(user.op["axes"])
    last = len(axes) - 1
    if kind == "matmul" and axes[-1] >= last - 1:
        return axes
    reshaped = any(later and later.op.kind == "reshape" for later in users[user.outputs[0]])
    return axes if reshaped and axes and axes[-1] == last else None
