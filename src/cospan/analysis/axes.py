"""How each primitive's axes line up, written like an einsum, so that the batch axis can be followed."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from cospan.ir.op import Op
from cospan.types.dims import product, same
from cospan.types.ragged_shapes import Shape

Labels = list[Hashable]
"""A label for each axis. An axis that reaches the result has that result axis's number; one that is
summed or reduced has another label; None marks one that the primitive works across."""

ELEMENTWISE = frozenset(
    """add subtract multiply divide floor_divide remainder power maximum minimum arctan2 bitwise_and
    bitwise_or bitwise_xor left_shift right_shift equal not_equal less less_equal greater greater_equal
    negative absolute sign floor ceil rint trunc sqrt exp expm1 log log1p tanh erf sin cos invert where cast
    bitcast multiply_high""".split()  # noqa: SIM905
)
REDUCTIONS = frozenset(("sum", "prod", "max", "min"))
CONTROL = frozenset(("cond", "scan", "while_loop"))


class RuleContext(NamedTuple):
    """One use of a primitive."""

    op: Op
    operands: Sequence[Shape]
    result: Shape


def _broadcast(ctx: RuleContext) -> list[Labels]:
    rank = len(ctx.result)
    return [list(range(rank - len(shape), rank)) for shape in ctx.operands]


def _along_axis(ctx: RuleContext) -> list[Labels]:
    return [
        [None if axis == ctx.op["axis"] else axis for axis in range(len(shape))] for shape in ctx.operands
    ]


def _transpose(ctx: RuleContext) -> list[Labels]:
    return [[ctx.op["axes"].index(axis) for axis in range(len(ctx.result))]]


def _reshape(ctx: RuleContext) -> list[Labels]:
    (old,), new = ctx.operands, ctx.result
    labels: Labels = [None] * len(old)
    for axis, size in enumerate(old):
        for other, new_size in enumerate(new):
            if (
                other not in labels
                and same(size, new_size)
                and same(product(old[:axis]), product(new[:other]))
            ):
                labels[axis] = other
                break
    return [labels]


def _reduction(ctx: RuleContext) -> list[Labels]:
    rank, reduced = len(ctx.operands[0]), reduced_axes(ctx.op)
    kept = [axis for axis in range(rank) if ctx.op["keepdims"] or axis not in reduced]
    return [[("reduced", axis) if axis in reduced else kept.index(axis) for axis in range(rank)]]


def reduced_axes(op: Op) -> tuple[int, ...]:
    return (op["axis"],) if isinstance(op["axis"], int) else tuple(op["axis"])


def _matmul(ctx: RuleContext) -> list[Labels]:
    rank = len(ctx.result)
    left, right = (range(rank - len(shape), rank - 2) for shape in ctx.operands)
    return [[*left, rank - 2, "contracted"], [*right, "contracted", rank - 1]]


def _gather(ctx: RuleContext) -> list[Labels]:
    axis, batch = ctx.op["axis"], ctx.op["batch"]
    after = axis + len(ctx.operands[1]) - batch
    return [[*range(axis), None, *range(after, len(ctx.result))], [*range(batch), *range(axis, after)]]


def _scatter(ctx: RuleContext) -> list[Labels]:
    axis, batch = ctx.op["axis"], ctx.op["batch"]
    own = [("index", position) for position in range(batch, len(ctx.operands[1]))]
    before, after = range(axis), range(axis + 1, len(ctx.result))
    return [[*before, None, *after], [*range(batch), *own], [*before, *own, *after]]


RULES: dict[str, Callable[[RuleContext], list[Labels]]] = {
    **dict.fromkeys((*ELEMENTWISE, "broadcast_to", "constant", "load", "size", "arange"), _broadcast),
    **dict.fromkeys(("slice", "concatenate", "update_slice", "cumsum", "cumprod", "argsort"), _along_axis),
    **dict.fromkeys((*REDUCTIONS, "argmax", "argmin"), _reduction),
    "transpose": _transpose,
    "reshape": _reshape,
    "matmul": _matmul,
    "gather": _gather,
    "scatter": _scatter,
}
