"""The types of wires: tensors, the Nats, Shapes and Dtypes that describe them, and records."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cospan.support.errors import CheckError, Undecidable
from cospan.types import ragged_shapes
from cospan.types.dims import Dim, Size
from cospan.types.dtypes import DType, DtypeVar, as_dtype
from cospan.types.parse import parse_size
from cospan.types.placements import as_placement

MAX_RANK = 64
"""NumPy's own limit."""


@dataclass(frozen=True, repr=False)
class ShapeVar:
    """Stands for any leading axes, or for a whole shape. `...` is the one with no name."""

    name: str = ""

    def __repr__(self) -> str:
        return f"...{self.name}"


def size_key(size: object) -> Hashable:
    """What compares sizes by normal form; a ragged dim's own `==` may raise."""
    return size.poly if isinstance(size, Dim) else size


class Type:
    """An immutable type, compared by normal form."""

    __slots__ = ("_hash", "_key", "is_generic")
    _key: Hashable
    _hash: int
    is_generic: bool
    """Whether a rank or a dtype in it is not known."""

    def _identify(self, *parts: Hashable, is_generic: bool = False) -> None:
        self.is_generic = is_generic
        self._key = (type(self).__name__, *parts)
        self._hash = hash(self._key)

    @property
    def dialects(self) -> tuple[str, ...]:
        """Those whose type rules a value of this type is subject to."""
        return ()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Type) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        slots: tuple[str, ...] = type(self).__slots__
        return type(self), tuple(getattr(self, slot) for slot in slots)


def _placed(text: str, placement: Hashable) -> str:
    return text if placement is None else f"{text} @ {placement}"


class TensorType(Type):
    """A dtype and a shape. In a generic type the dtype may be a `DtypeVar`, and axis 0 a `ShapeVar`."""

    __slots__ = ("dtype", "shape", "placement")  # noqa: RUF023 (in the order of the arguments)
    dtype: DType
    shape: tuple[Size, ...]
    placement: Any

    def __init__(self, dtype: DType | DtypeVar, shape: Iterable[Any], placement: Hashable = None) -> None:
        self.dtype = dtype  # type: ignore[assignment]
        self.shape = tuple(shape)
        self.placement = placement
        is_generic = isinstance(dtype, DtypeVar) or not has_rank(self.shape)
        name = dtype if isinstance(dtype, DtypeVar) else dtype.name
        self._identify(name, placement, *map(size_key, self.shape), is_generic=is_generic)

    @property
    def dialects(self) -> tuple[str, ...]:
        return ("secure",) * (self.placement is not None) + ("fixed",) * self.dtype.is_fixed

    @property
    def has_rank(self) -> bool:
        return has_rank(self.shape)

    @property
    def ndim(self) -> int:
        """How many axes there are."""
        if not self.has_rank:
            raise Undecidable(f"the rank of {self} is not known")
        return len(self.shape)

    @property
    def strides(self) -> tuple[Size, ...]:
        """The strides of the row-major layout, in elements."""
        if not self.has_rank:
            raise CheckError(f"{self} has no strides, since its rank is not known")
        return ragged_shapes.strides(self.shape)

    def with_shape(self, shape: Iterable[Any]) -> TensorType:
        return TensorType(self.dtype, shape, self.placement)

    def with_dtype(self, dtype: DType | DtypeVar) -> TensorType:
        return TensorType(dtype, self.shape, self.placement)

    def __matmul__(self, placement: Hashable) -> TensorType:
        return TensorType(self.dtype, self.shape, None if placement is None else as_placement(placement))

    def __repr__(self) -> str:
        return _placed(f"{self.dtype}[{', '.join(map(str, self.shape)) or '()'}]", self.placement)


class NatType(Type):
    """A Python int whose value is this size. It is weak: it takes the dtype of a tensor that it meets."""

    __slots__ = ("size",)

    def __init__(self, size: Size | str) -> None:
        self.size: Size = parse_size(size) if isinstance(size, str) else size
        self._identify(size_key(self.size))

    def __repr__(self) -> str:
        return f"Nat({self.size})"


class ScalarType(Type):
    """A Python float, weak as a Nat is. Its `value` is None when it is known only at run time.

    It may then have a `ratio`: two sizes, of which it is the quotient, rounded once.
    """

    __slots__ = ("value", "ratio")  # noqa: RUF023

    def __init__(self, value: float | None = None, ratio: tuple[Size, Size] | None = None) -> None:
        self.value, self.ratio = value, ratio
        self._identify(repr(value), *map(size_key, ratio or ()))

    def __repr__(self) -> str:
        return "float" if self.value is None else f"float({self.value!r})"


class WeakType(TensorType):
    """A Python bool or int that is computed at run time, so a tensor carries it.

    A comparison of sizes has a `size`, which is 1 where it holds and 0 elsewhere.
    """

    __slots__ = ("size",)

    def __init__(self, dtype: DType, size: Size | None = None) -> None:
        super().__init__(dtype, ())
        self.size = size
        self._identify(dtype.name, size_key(size))

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakType, (self.dtype, self.size)


def plain(type: Type) -> Type:
    """The type without what is known of how its number comes from sizes."""
    if isinstance(type, WeakType):
        return TensorType(type.dtype, ())
    if isinstance(type, RecordType):
        return RecordType({name: plain(part) for name, part in type.fields.items()})
    return ScalarType() if isinstance(type, ScalarType) and type.ratio else type


class ShapeType(Type):
    __slots__ = ("shape", "placement")  # noqa: RUF023

    def __init__(self, shape: Iterable[Any], placement: Hashable = None) -> None:
        self.shape: tuple[Size, ...] = tuple(shape)
        self.placement: Any = placement
        self._identify(placement, *map(size_key, self.shape), is_generic=not has_rank(self.shape))

    @property
    def dialects(self) -> tuple[str, ...]:
        return ("secure",) * (self.placement is not None)

    def __repr__(self) -> str:
        return _placed(f"Shape[{', '.join(map(str, self.shape))}]", self.placement)


class DtypeType(Type):
    __slots__ = ("dtype",)

    def __init__(self, dtype: DType | DtypeVar) -> None:
        self.dtype = dtype
        self._identify(dtype, is_generic=isinstance(dtype, DtypeVar))

    def __repr__(self) -> str:
        return f"Dtype({self.dtype})"


class RecordType(Type):
    """Named values on one wire, passed and returned as a dict. The fields are sorted by name."""

    __slots__ = ("fields",)

    def __init__(self, fields: Mapping[str, Type] | Iterable[tuple[str, Type]]) -> None:
        given = dict(fields)
        if not all(isinstance(name, str) for name in given):
            raise CheckError(f"the fields of a record are named by strings, not {list(given)!r:.80}")
        self.fields: dict[str, Type] = dict(sorted(given.items()))
        self._identify(*self.fields.items(), is_generic=any(part.is_generic for part in given.values()))

    @property
    def dialects(self) -> tuple[str, ...]:
        return tuple({name: None for part in self.fields.values() for name in part.dialects})

    def __getitem__(self, name: str) -> Type:
        return self.fields[name]

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name}: {field}" for name, field in self.fields.items()) + "}"


class OpaqueType(Type):
    """The wire of a free box: a name, and no more."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name
        self._identify(name)

    def __repr__(self) -> str:
        return self.name


class _Unknown(Type):
    __slots__ = ()

    def __init__(self) -> None:
        self._identify(is_generic=True)

    def __reduce__(self) -> Any:
        return "UNKNOWN"

    def __repr__(self) -> str:
        return "?"


UNKNOWN: Type = _Unknown()
"""The type of a wire about which nothing was declared or could be inferred."""


def has_rank(shape: tuple[Any, ...]) -> bool:
    return not (shape and isinstance(shape[0], ShapeVar))


def tensor_type(dtype: Any, dims: Iterable[Any]) -> TensorType:
    """The type that a user writes: dims are ints, Dims, text such as "2*n + 1", or a leading `...`."""
    dims = list(dims)
    if len(dims) > MAX_RANK:
        raise CheckError(f"a type has at most {MAX_RANK} axes, not {len(dims)}")
    known = {dim.name: dim for dim in dims if isinstance(dim, Dim) and dim.name}
    shape = [_dim(dim, known) for dim in dims]
    if any(isinstance(dim, ShapeVar) for dim in shape[1:]):
        raise CheckError("`...` stands for leading axes, so it comes first, as in f32[..., 64]")
    return TensorType(dtype, shape)


def _dim(dim: Any, known: Mapping[str, Size]) -> Size | ShapeVar:
    if dim is Ellipsis:
        return ShapeVar()
    if isinstance(dim, str):
        text = dim.strip()
        dim = ShapeVar(text[3:]) if text.startswith("...") else parse_size(text, known)
    if isinstance(dim, Dim | ShapeVar):
        return dim
    if isinstance(dim, bool) or not hasattr(dim, "__index__") or not 0 <= dim < 2**63:
        raise CheckError(f'a dim is a count, a Dim or text such as "2*n + 1", not {dim!r:.80}')
    return operator.index(dim)


def type_var(name: str) -> TensorType:
    """Stands for a whole tensor type. Its `.shape` and `.dtype` can be used in other types."""
    return TensorType(DtypeVar(name), (ShapeVar(name),))


def as_type(value: Any) -> Type:
    """The type meant by a declaration: a type, a dict of them, a Dim for a Nat, or an example array."""
    if isinstance(value, Type):
        return value
    if isinstance(value, DType | DtypeVar):
        return TensorType(value, (ShapeVar(),))
    if isinstance(value, Mapping):
        return RecordType({name: as_type(field) for name, field in value.items()})
    if isinstance(value, Dim) or type(value) is int:
        return NatType(value)
    if value is float or type(value) is float:
        return ScalarType()
    if value is None:
        return UNKNOWN
    if hasattr(value, "dtype") and isinstance(getattr(value, "shape", None), tuple):
        return TensorType(as_dtype(value.dtype), value.shape)
    raise CheckError(f'expected a type such as f32["b", 64], but got {value!r:.80}')


def leaf_types(type: Type) -> list[TensorType]:
    """The tensors that carry a value of this type. Nats, Shapes and Dtypes need none."""
    if isinstance(type, TensorType):
        return [type.with_shape(()) if isinstance(type, WeakType) else type]
    if isinstance(type, RecordType):
        return [leaf for field in type.fields.values() for leaf in leaf_types(field)]
    return [TensorType(as_dtype("f64"), ())] if isinstance(type, ScalarType) and type.value is None else []
