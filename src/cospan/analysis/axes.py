"""How a primitive treats its operands: which axes line up, and in which operands it is linear.

Ragged lowering, the proof that rows are independent and `vmap` all follow a batch axis by this.
"""

from collections.abc import Collection, Sequence

from cospan.ir.op import Op, Primitive
from cospan.ir.rules import Axes, Labels, Shape
from cospan.ir.traits import Trait
from cospan.ops.rules import BROADCAST


def axes_of(op: Op) -> Axes | None:
    """None for a primitive that does not say, which can only be decomposed or taken row by row."""
    own = op.operation.axes if isinstance(op.operation, Primitive) else None
    return own or (BROADCAST if op.has(Trait.ELEMENTWISE | Trait.SOURCE) else None)


def labels_of(op: Op, operands: Sequence[Shape], result: Shape) -> list[Labels] | None:
    return axes.labels(op, operands, result) if (axes := axes_of(op)) else None


def addends(op: Op) -> list[range]:
    """Each group of ports in which it is linear, taken together. A product has one for each factor."""
    groups = op.operation.linear if isinstance(op.operation, Primitive) else ()
    return [range(op.inputs)[group] for group in groups]


def is_linear(op: Op, varying: Collection[int], zeros: Collection[int]) -> bool:
    """Whether it is linear in the operands at the `varying` ports, given those at which it gets zeros."""
    if op.has(Trait.CONVERSION) and not op["dtype"].has_nan:  # It rounds.
        return False
    return any(
        all(port in group for port in varying) and all(port in varying or port in zeros for port in group)
        for group in addends(op)
    )


def adds_up(op: Op) -> bool:
    """Whether it sums over the axes that do not reach its result, so that parts of them give parts of it."""
    return op.has(Trait.REDUCTION | Trait.CONTRACTS) and bool(addends(op))


def gives_zeros(op: Op, gets_zeros: bool) -> bool:
    """Whether its result is all zeros, given whether its operands are."""
    if op.kind == "constant":
        return not op["value"].array.any()
    return gets_zeros and op.inputs == 1 and bool(addends(op))
