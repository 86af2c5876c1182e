"""The type rules of fixed point: a declared type encodes its argument, and a product needs room."""

from collections.abc import Sequence

from cospan.check.checked import DIALECTS, DialectRules, Typing
from cospan.dialects.fixed.formats import missing_bits, no_room
from cospan.ir.op import Op, Primitive, make_op
from cospan.ir.type_rules import Mismatch
from cospan.ops.rules import EACH
from cospan.types.fixed import Fixed
from cospan.types.tensors import TensorType, Type


def is_product(op: Op) -> bool:
    """Whether it is linear in each of two operands, so its exact result has twice the fractional bits."""
    return isinstance(op.operation, Primitive) and op.operation.linear == EACH


class _Rules(DialectRules):
    def entering(self, arg: TensorType, declared: TensorType) -> tuple[TensorType, Op] | None:
        dtype = declared.dtype
        return None if arg.dtype == dtype else (arg.with_dtype(dtype), make_op("cast", dtype=dtype))

    def results(self, args: Sequence[Type], typing: Typing) -> tuple[Type, ...]:
        dtype = typing.operands[0] if is_product(typing.op) and typing.operands else None
        if isinstance(dtype, Fixed) and missing_bits(dtype):
            raise Mismatch(no_room(dtype))
        return typing.outputs


DIALECTS["fixed"] = _Rules()
