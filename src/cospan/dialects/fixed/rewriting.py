"""What the passes share that rewrite a program with fixed point: the walk, a builder, and flags."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Generic, TypeVar

from cospan.dialects.secure.type_rules import meeting_place
from cospan.ir.builder import Builder, Value
from cospan.ir.op import Op, make_op
from cospan.ir.program import Node, Program
from cospan.types.fixed import Fixed
from cospan.types.placements import Placement
from cospan.types.tensors import TensorType, bool_, f64, i64

V = TypeVar("V")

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


class Rewriter(Generic[V]):
    """Evaluates programs on values that stand for wires of a new one."""

    builder: Builder

    def run(self, program: Program, args: Sequence[V]) -> list[V]:
        return self.builder.inline(program, args, partial(self.apply, program))

    def apply(self, program: Program, node: Node, args: list[V]) -> Sequence[V]:
        raise NotImplementedError


def regrouped(op: Op, widths: Sequence[int]) -> Op:
    """A branch or a loop whose inputs become so many wires each."""
    start = 0
    for group in ("carries", "sequences"):
        if group in op.attrs:
            stop = start + op[group]
            op, start = op.replace(**{group: sum(widths[start:stop])}), stop
    return op


def box_name(node: Node, builder: Builder) -> str:
    """What a message calls the node that is being rewritten."""
    return " / ".join((*builder.path, node.op.name))


def axes_of(node: Node, rank: int) -> tuple[int, ...]:
    """Those that it works along, counted from the front. A definition has them as the user gave them."""
    given = node.op["axis"]
    axes = range(rank) if given is None else given if isinstance(given, tuple) else [given]
    return tuple(sorted(axis % rank for axis in axes))


def number_like(x: Value, number: float) -> Value:
    """In the dtype of another value, which may be fixed point."""
    return x.builder.scalar(number, f64).cast(x.dtype)


def refined_order(order: Value, keys: Value, axis: int) -> Value:
    """An `argsort`, sorted again by more significant keys. Both sorts are stable."""
    last = len(keys.shape) - 1
    order, keys = order.move_axis(axis, last), keys.move_axis(axis, last)
    again = keys.apply("gather", order, axis=last, batch=last).apply("argsort", axis=last)
    return order.apply("gather", again, axis=last, batch=last).move_axis(last, axis)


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
    return x.builder.emit(make_op(kind, to=str(where)), [x], x.type @ where)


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


def any_along(flag: Value, axes: Sequence[int]) -> Value:
    """By counting, which on shares takes the same rounds at every size."""
    return flag.cast(i64).reduce("sum", axes, keepdims=True).cast(bool_) if axes else flag
