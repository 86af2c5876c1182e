"""Python values where two ways meet: the leaves that wires carry, and the one type that both can have."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from cospan.frontend import aliasing
from cospan.frontend.flow.exits import RESULT
from cospan.frontend.flow.session import Unsettled, is_record
from cospan.frontend.flow.state import UNDEFINED, Place, State, is_same
from cospan.frontend.wire import Wire, emit, is_number, lift
from cospan.ir.type_rules import NeedsRank, as_tensor
from cospan.ops.elementwise import common_dtype
from cospan.types.tensors import (
    NatType,
    ScalarType,
    TensorType,
    Type,
    WeakType,
    bool_,
    c128,
    f64,
    i64,
    integer_limits,
)

_LEAVES = (Wire, int, float, complex, np.generic, np.ndarray)


def is_leaf(value: Any) -> bool:
    return isinstance(value, _LEAVES) and not isinstance(value, str)


def is_array(value: Any) -> bool:
    """Whether it can be changed in place."""
    if isinstance(value, Wire):
        return (
            isinstance(value.type, TensorType)
            and not aliasing.is_scalar(value)
            and not aliasing.is_either(value)
        )
    return isinstance(value, np.ndarray)


def _parts(value: Any) -> list[Any] | None:
    if type(value) is dict:
        return list(value.values())
    if is_record(value):
        return list(vars(value).values())
    return list(value) if isinstance(value, tuple | list) else None


def paired(place: Place, first: Any, second: Any) -> list[tuple[Any, Any]]:
    """The leaves of two values of one structure. A variable with no value has any structure."""
    known = second if first is UNDEFINED else first
    if is_leaf(known) and (second is UNDEFINED or is_leaf(second)):
        return [(first, second)]
    sides = [[UNDEFINED] * len(_parts(known) or ()) if x is UNDEFINED else _parts(x) for x in (first, second)]
    is_alike = UNDEFINED is first or UNDEFINED is second or type(first) is type(second)
    if is_alike and sides[0] is not None and sides[1] is not None and _parts(known) is not None:
        keys = [
            list(vars(x) if is_record(x) else x) for x in (first, second) if type(x) is dict or is_record(x)
        ]
        if len(sides[0]) == len(sides[1]) and keys[:1] == keys[-1:]:
            return [pair for a, b in zip(sides[0], sides[1]) for pair in paired(place, a, b)]
    elif first is UNDEFINED or second is UNDEFINED or is_same(first, second):
        return []
    raise unsettled(place, first, second)


def rebuilt(pattern: Any, leaves: Iterator[Any]) -> Any:
    if is_leaf(pattern):
        return next(leaves)
    if (parts := _parts(pattern)) is None:
        return pattern
    new = [rebuilt(part, leaves) for part in parts]
    if type(pattern) is dict:
        return dict(zip(pattern, new))
    if is_record(pattern):
        vars(record := copy.copy(pattern)).update(zip(vars(pattern), new))
        return record
    return getattr(type(pattern), "_make", type(pattern))(new)


def unsettled(place: Place, first: Any, second: Any) -> Unsettled:
    def shown(value: Any) -> str:
        if not isinstance(value, Wire | tuple | list | dict) and State([value], False).has_wires:
            return f"a {type(value).__name__}"
        return str(value.type) if isinstance(value, Wire) else f"{value!r:.60}"

    name = "the result" if place.key == RESULT else f"the value of {place.key!r}"
    cause = f"{name} is {shown(first)} on one way through this branch or loop, and {shown(second)} on another"
    return Unsettled(f"{cause}: give it numbers or arrays of one shape and dtype on both, and no None")


def type_of(leaf: Any) -> Type:
    """To us a Python bool is weak too."""
    type: Type = WeakType(bool_, int(leaf)) if isinstance(leaf, bool) else lift(leaf).type
    if type.is_generic:
        raise NeedsRank("the types of its inputs")
    return type


def at_run_time(type: Type) -> Type:
    """The type of a variable that starts with a value of this type, and may get another."""
    if isinstance(type, ScalarType):
        return ScalarType()
    return WeakType(as_tensor(type).dtype) if isinstance(type, NatType | WeakType) else type


def joined(first: Type, second: Type) -> Type:
    """Numbers mix as they would in a sum, and a scalar takes the shape of an array."""
    if not all(isinstance(type, TensorType | NatType | ScalarType) for type in (first, second)):
        return first
    tensors = [type for type in (first, second) if type_is_strong(type)]
    if not tensors:
        dtypes = {as_tensor(type).dtype for type in (first, second)}
        dtype = next(each for each in (c128, f64, i64, bool_) if each in dtypes)
        return ScalarType() if dtype is f64 else WeakType(dtype)
    dtype = common_dtype([first, second])
    for type in (first, second):
        if isinstance(type, NatType) and isinstance(type.size, int) and dtype.is_integer:
            low, high = integer_limits(dtype)
            dtype = dtype if low <= type.size <= high else i64
    return max(map(as_tensor, tensors), key=lambda type: len(type.shape)).with_dtype(dtype)


def type_is_strong(type: Type) -> bool:
    return isinstance(type, TensorType) and not isinstance(type, WeakType)


def conformed(leaf: Any, type: Type) -> Wire:
    """The leaf as a wire of a type that `joined` gave. Zeros stand for a variable with no value."""
    if leaf is UNDEFINED:
        if isinstance(type, NatType):
            return lift(type.size)
        leaf = emit("cast", 0, dtype=as_tensor(type).dtype)
    wire = lift(leaf).detached()
    if wire.type == type or not isinstance(type, TensorType | ScalarType):
        return wire
    wanted = as_tensor(type)
    if type_is_strong(type) and is_number(wire) and wanted.dtype.is_integer and wanted.dtype is not i64:
        wire = wire + emit("cast", 0, dtype=wanted.dtype)  # Unlike a cast, it refuses what does not fit.
    elif as_tensor(wire.type).dtype != wanted.dtype or (type_is_strong(type) and is_number(wire)):
        wire = emit("cast", wire, dtype=wanted.dtype)
    if not type_is_strong(type):
        return emit("as_number", wire)
    return emit("broadcast_to", wire, shape=wanted.shape) if wanted.shape and not wire.type.shape else wire
