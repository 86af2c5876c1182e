"""Finding the derivative rule of an operation, and applying it to wires."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import TypeVar

from cospan.frontend import control
from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.ir.op import Op, Primitive
from cospan.ir.rules import Derivative, Piece, RuleContext, Scattered
from cospan.ir.traits import Trait
from cospan.library import basics
from cospan.library.basics import (
    broadcast,
    cast,
    differs,
    dtype_of,
    equals,
    reshape,
    shape_of,
    total,
    where,
    widened,
    working,
)
from cospan.types.dims import same
from cospan.types.tensors import TensorType

T = TypeVar("T")
Flags = tuple[bool, ...]
Tangents = Sequence[Wire | None]
"""None stands for zeros, which then cost nothing."""
Term = Wire | Piece[Wire] | Scattered[Wire] | None

RULES: dict[str, Derivative] = {}
"""For the library definitions that have a better rule than their bodies give."""


def derivative_of(op: Op) -> Derivative | None:
    return op.operation.derivative if isinstance(op.operation, Primitive) else RULES.get(op.kind)


def is_pointwise(op: Op) -> bool:
    return (rule := derivative_of(op)) is not None and rule.is_pointwise


def tamed(value: Wire, d: Wire) -> Wire:
    """The value, but 0 where it is NaN and `d` is 0.

    Selecting on `d == 0` alone would be shorter, and would make second derivatives wrong at those places.
    """
    if not dtype_of(value).has_nan:
        return value
    return where(equals(d, 0) & differs(value, value), 0, value)


@definition(traits=Trait.PLUMBING)
def chain_product(d: Wire, slope: Wire) -> Wire:
    return tamed(d * slope, d)


@definition(traits=Trait.PLUMBING)
def chain_quotient(d: Wire, divisor: Wire) -> Wire:
    return tamed(d / divisor, d)


def is_real(type: TensorType) -> bool:
    """Whether values of this type can vary smoothly."""
    return type.dtype.is_inexact


def zeros(type: TensorType) -> Wire:
    return broadcast(cast(0, type.dtype), type.shape)


def or_zeros(wire: Wire | None, type: TensorType) -> Wire:
    return zeros(type) if wire is None else wire


class Context(RuleContext[Wire]):
    """Gives the rules, which lie below the tracer, their way to add boxes."""

    emit = staticmethod(emit)
    cast = staticmethod(cast)
    widened = staticmethod(widened)
    zeros = staticmethod(zeros)
    broadcast = staticmethod(broadcast)
    reshape = staticmethod(reshape)
    permuted = staticmethod(basics.permuted)
    moved = staticmethod(basics.moved)
    sliced = staticmethod(basics.sliced)
    reversed_along = staticmethod(basics.reversed_along)
    scan = staticmethod(control.scan)


def working_type(type: TensorType) -> TensorType:
    return type.with_dtype(working(type.dtype))


def conformed(d: Wire, type: TensorType, rounded: bool = True) -> Wire:
    """A derivative in the type of its value: summed over axes that were broadcast, or broadcast itself.

    Unless it is to be `rounded`, that of a half stays in f32 if it was computed so.
    """
    if d.type == type:
        return d
    shape, wanted = shape_of(d), type.shape
    extra = len(shape) - len(wanted)
    stretched = [
        k for k in range(max(extra, 0), len(shape)) if same(wanted[k - extra], 1) and not same(shape[k], 1)
    ]
    if stretched:
        d = total(widened(d), (*range(extra), *stretched), keepdims=True)
        d = reshape(d, shape_of(d)[max(extra, 0) :])
    elif extra > 0:
        d = total(widened(d), tuple(range(extra)))
    if dtype_of(d) != type.dtype:
        d = cast(d, type.dtype if rounded else working(type.dtype))
    return broadcast(d, wanted)


def chosen(values: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return list(compress(values, flags))


def spread(values: Iterable[T], flags: Iterable[bool]) -> list[T | None]:
    """The inverse of `chosen`, with None in the other places."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def filled(tangents: Tangents, types: Sequence[TensorType], flags: Flags) -> list[Wire]:
    """The chosen tangents, with their zeros written out."""
    return [or_zeros(*pair) for pair in compress(zip(tangents, types), flags)]
