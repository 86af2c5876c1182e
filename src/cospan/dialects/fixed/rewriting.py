"""What the passes share that rewrite a program before its fixed point is lowered: a builder, and flags."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from cospan.dialects.secure.type_rules import meeting_place
from cospan.ir.builder import Builder, Value
from cospan.ir.op import Op, make_op
from cospan.ir.program import Node, Program
from cospan.types.dtypes import bool_, i64
from cospan.types.fixed import Fixed
from cospan.types.placements import Placement
from cospan.types.tensors import TensorType

CONTROL = ("cond", "scan", "while_loop")

FormatOf = Callable[[TensorType], Fixed | None]
"""The fixed-point dtype that a wire of this type is computed in, if any."""


def is_shared(type: TensorType) -> bool:
    return type.placement is not None and type.placement.is_shared


def formats(floats: Fixed | None) -> FormatOf:
    """Fixed point is its own format, and floats in shares have this one."""

    def format_of(type: TensorType) -> Fixed | None:
        if isinstance(type.dtype, Fixed):
            return type.dtype
        return floats if type.dtype.is_float and is_shared(type) else None

    return format_of


def programs_in(program: Program) -> Iterator[Program]:
    """The program and its bodies at every depth, each once."""
    seen, waiting = {program}, [program]
    while waiting:
        yield (current := waiting.pop())
        for body in (body for node in current.steps for body in node.bodies if body not in seen):
            seen.add(body)
            waiting.append(body)


class PlacingBuilder(Builder):
    """Writes nodes on fixed point and on placed values. A result is where its operands meet."""

    def create(self, op: Op, inputs: Sequence[Value], type: TensorType) -> Value:
        where = type.placement or reduce(meeting_place, (value.type.placement for value in inputs), None)
        return super().create(op, inputs, type @ where if where else type)

    def copy(self, node: Node, args: Sequence[Value]) -> list[Value]:
        if node.op.kind == "constant":
            return [self.constant(node.op["value"])]
        return self.append(node.op, args, node.types, node.bodies)

    def flag(self, truth: bool) -> Value:
        return self.scalar(truth, bool_)


def placed(x: Value, where: Placement | None, kind: str = "move") -> Value:
    if where is None or x.type.placement == where:
        return x
    return x.builder.emit(make_op(kind, to=str(where)), [x], TensorType(x.dtype, x.shape) @ where)


def is_always(flag: Value, truth: bool) -> bool:
    return flag.known is not None and bool((flag.known == truth).all())


def either(*flags: Value) -> Value:
    """Like `both` and `chosen`, it skips what is known, so its shape only broadcasts to that of them all."""
    if any(is_always(flag, True) for flag in flags):
        return flags[0].builder.scalar(True, bool_)
    open = [flag for flag in dict.fromkeys(flags) if not is_always(flag, False)]
    return reduce(Value.__or__, open) if open else flags[0].builder.scalar(False, bool_)


def both(*flags: Value) -> Value:
    if any(is_always(flag, False) for flag in flags):
        return flags[0].builder.scalar(False, bool_)
    open = [flag for flag in dict.fromkeys(flags) if not is_always(flag, True)]
    return reduce(Value.__and__, open) if open else flags[0].builder.scalar(True, bool_)


def chosen(flag: Value, if_true: Value, if_false: Value) -> Value:
    if if_true is if_false or is_always(flag, True):
        return if_true
    return if_false if is_always(flag, False) else flag.where(if_true, if_false)


def any_along(flag: Value, axes: Sequence[int], keepdims: bool = True) -> Value:
    """By counting, which on shares takes the same rounds at every size."""
    return flag.cast(i64).reduce("sum", axes, keepdims).cast(bool_) if axes else flag
