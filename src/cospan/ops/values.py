"""The primitives that make values, and the static ones on Nats, Shapes, Dtypes and records."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cospan.ir.op import REQUIRED, Constant, Primitive, declare
from cospan.ir.rules import CostRule
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, Use, as_tensor, axis_of, need_rank, not_a_tensor, primitive
from cospan.ops.rules import copies, free
from cospan.support.errors import suggestion
from cospan.types.claims import Condition
from cospan.types.tensors import (
    DtypeType,
    NatType,
    RecordType,
    ScalarType,
    ShapeType,
    TensorType,
    Type,
    as_dtype,
    i64,
)


def _constant(use: Use) -> Type:
    if not isinstance(use["value"], Constant):
        raise Mismatch(f"needs an array as its value, not {use['value']!r:.80}", None)
    array = use["value"].array
    return TensorType(as_dtype(array.dtype), array.shape)


def _size(use: Use) -> Type:
    use.size("value", use["value"], None)
    return TensorType(i64, ())


def _arange(use: Use) -> Type:
    return TensorType(i64, (use.size("size", use["size"]),))


def _source(
    name: str, attribute: str, infer: Callable[[Use], Type], make: Callable[[Any], object], cost: CostRule
) -> None:
    def impl(**attrs: Any) -> Callable[[], object]:
        return partial(make, attrs[attribute])

    traits = Trait.SOURCE | Trait.FLAT | (Trait.LITERAL if name == "constant" else 0)
    declare(Primitive(name, 0, 1, {attribute: REQUIRED}, traits, infer=infer, impl=impl, cost=cost))


_source("constant", "value", _constant, lambda value: value.array, free)
_source("size", "value", _size, lambda value: np.asarray(value, np.int64), free)
_source("arange", "size", _arange, lambda size: np.arange(size, dtype=np.int64), copies)


@primitive("nat", 0, traits=Trait.LITERAL, value=REQUIRED)
def _nat(use: Use) -> Type:
    return NatType(use.size("value", use["value"], None))


@primitive("scalar", 0, traits=Trait.LITERAL, value=REQUIRED)
def _scalar(use: Use) -> Type:
    if not isinstance(use["value"], float):
        raise Mismatch(f"needs a float as its value, not {use['value']!r:.80}", None)
    return ScalarType(use["value"])


@primitive("dtype", 0, traits=Trait.LITERAL, value=REQUIRED)
def _dtype(use: Use) -> Type:
    return DtypeType(as_dtype(use["value"]))


@primitive("shape_of", 1, traits=Trait.DESCRIBES | Trait.READS_TYPE)
def _shape_of(use: Use, x: Type) -> Type:
    return ShapeType(as_tensor(x).shape)


@primitive("dtype_of", 1, traits=Trait.DESCRIBES | Trait.READS_TYPE)
def _dtype_of(use: Use, x: Type) -> Type:
    return DtypeType(as_tensor(x).dtype)


@primitive("size_of", 1, traits=Trait.DESCRIBES | Trait.READS_TYPE, axis=REQUIRED)
def _size_of(use: Use, x: Type) -> Type:
    shape = x.shape if isinstance(x, ShapeType) else as_tensor(x).shape
    return NatType(shape[axis_of(shape, use["axis"])])


@primitive("pack", None, traits=Trait.DESCRIBES)
def _pack(use: Use, *types: Type) -> Type:
    sizes = []
    for port, type in enumerate(types):
        if not isinstance(type, NatType):
            raise not_a_tensor("Nats", type, port)
        sizes.append(type.size)
    return ShapeType(sizes)


@primitive("unpack", 1, None, lambda attrs: attrs["count"], traits=Trait.DESCRIBES, count=REQUIRED)
def _unpack(use: Use, shape: Type) -> tuple[Type, ...]:
    if not isinstance(shape, ShapeType):
        raise not_a_tensor("a Shape", shape)
    need_rank(shape.shape)
    if len(shape.shape) != use["count"]:
        raise Mismatch(f"needs a shape of {use['count']} axes, but gets {len(shape.shape)}")
    return tuple(map(NatType, shape.shape))


@primitive("record", None, traits=Trait.ON_RECORDS, names=REQUIRED)
def _record(use: Use, *fields: Type) -> Type:
    names: Any = use["names"]
    if not isinstance(names, tuple) or not len(set(names)) == len(names) == len(fields):
        raise Mismatch(f"needs {len(fields)} different names, but is given {names!r:.80}", None)
    return RecordType(zip(names, fields))


def _fields(record: Type) -> dict[str, Type]:
    if not isinstance(record, RecordType):
        raise not_a_tensor("a record", record)
    return record.fields


@primitive("field", 1, traits=Trait.ON_RECORDS, name=REQUIRED)
def _field(use: Use, record: Type) -> Type:
    fields, name = _fields(record), use["name"]
    if name not in fields:
        raise Mismatch(f"finds no field {name!r}{suggestion(str(name), fields)}")
    return fields[name]


@primitive("with_field", 2, traits=Trait.ON_RECORDS, name=REQUIRED)
def _with_field(use: Use, record: Type, value: Type) -> Type:
    return RecordType(_fields(record) | {use["name"]: value})


@primitive("require", 0, None, 0, claim=REQUIRED, left=REQUIRED, right=REQUIRED, cause="")
def _require(use: Use) -> tuple[Type, ...]:
    """States that `left` is "at_most" `right`, or "divides" it. `cause` is the error where that is false."""
    if use["claim"] not in ("at_most", "divides"):
        raise Mismatch(f'has the claims "at_most" and "divides", not {use["claim"]!r}', None)
    sides = (use.size(side, use[side], None) for side in ("left", "right"))
    use.require(getattr(Condition, use["claim"])(*sides), str(use["cause"]), port=None)
    return ()
