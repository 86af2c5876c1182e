"""The types of wires: dtypes and their promotion, tensors, the Nats, Shapes and Dtypes of those, and records.

A tensor type holds a dtype, and a dtype makes tensor types, as in `f32["b", 64]`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from cospan.support.errors import CheckError, Undecidable, suggestion
from cospan.types import ragged_shapes
from cospan.types.dims import Dim, Size
from cospan.types.parse import parse_size
from cospan.types.placements import as_placement

MAX_RANK = 64
"""NumPy's own limit."""


_QUESTIONS = {
    "is_float": "f",
    "is_bool": "b",
    "is_integer": "iu",
    "is_unsigned": "u",
    "is_signed": "i",
    "is_fixed": "x",
    "is_integral": "biu",
    "is_real": "fx",
    "is_complex": "c",
    "is_inexact": "fxc",
    "has_nan": "fc",
    "is_unknown": "?",
    "may_be_complex": "c?",
}


class _ElementType:
    is_bool: bool
    is_signed: bool
    is_unsigned: bool
    is_integer: bool
    is_integral: bool
    """Whether it is an integer or a bool."""
    is_float: bool
    is_fixed: bool
    is_real: bool
    """Whether it is a float or fixed point."""
    is_complex: bool
    is_inexact: bool
    """Whether its values can vary smoothly, as real and complex numbers do."""
    has_nan: bool
    is_unknown: bool
    may_be_complex: bool

    def _classify(self, kind: str) -> None:
        """Plain attributes, since passes ask these of every wire."""
        vars(self).update({question: kind in kinds for question, kinds in _QUESTIONS.items()})

    def __getitem__(self, dims: Any) -> TensorType:
        """The type of tensors with these dims: `f32["b", 64]`, `f32[..., 64]`, `f32[()]`."""
        return tensor_type(self, dims if isinstance(dims, tuple | list) else (dims,))

    __iter__ = None  # Or Python would iterate through `__getitem__` for ever.


@dataclass(frozen=True, eq=False, repr=False)
class DType(_ElementType):
    """An element type. Its `kind` is "b", "i", "u", "f" or "c" as in NumPy, or "x" for fixed point."""

    name: str
    numpy: np.dtype[Any]
    kind: str
    bits: int

    def __post_init__(self) -> None:
        self._classify(self.kind)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Lets NumPy take this wherever it takes a dtype."""
        return self.numpy

    @property
    def part(self) -> DType:
        """The dtype of the real part."""
        return as_dtype(f"f{self.bits // 2}") if self.is_complex else self

    def promote_with(self, other: DType) -> DType:
        """The dtype that values of the two are brought to when they meet."""
        if other.is_fixed:
            return other.promote_with(self)
        if bf16 not in (self, other):
            return as_dtype(np.promote_types(self.numpy, other.numpy))
        rest = other if self is bf16 else self
        return bf16 if rest is bf16 or rest.bits <= 8 else f32.promote_with(rest)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self.name == other.name
        if isinstance(other, np.dtype | type):
            return not self.is_fixed and bool(self.numpy == other)
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class DtypeVar(_ElementType):
    """Stands for any dtype, or with `floating` for any float: `DtypeVar("T")["n"]`."""

    name: str
    floating: bool = False

    def __post_init__(self) -> None:
        self._classify(self.kind)

    @property
    def kind(self) -> str:
        return "f" if self.floating else "?"

    def __repr__(self) -> str:
        return self.name


class _BFloat16(DType):
    """NumPy has it only through ml_dtypes, which most programs need not wait for."""

    def __init__(self) -> None:
        vars(self).update(name="bf16", kind="f", bits=16)
        self._classify("f")

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        import ml_dtypes

        return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))


def _native(name: str, scalar: type, kind: str) -> DType:
    return DType(name, np.dtype(scalar), kind, np.dtype(scalar).itemsize * 8)


bool_ = _native("bool", np.bool_, "b")
i8, i16, i32, i64 = (_native(f"i{n}", getattr(np, f"int{n}"), "i") for n in (8, 16, 32, 64))
u8, u16, u32, u64 = (_native(f"u{n}", getattr(np, f"uint{n}"), "u") for n in (8, 16, 32, 64))
f16, f32, f64 = (_native(f"f{n}", getattr(np, f"float{n}"), "f") for n in (16, 32, 64))
bf16: DType = _BFloat16()
c64, c128 = (_native(f"c{n}", getattr(np, f"complex{n}"), "c") for n in (64, 128))

DTYPES = (bool_, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64)
"""Those that every back end computes in."""

ALL_DTYPES = (*DTYPES, c64, c128)

FAMILIES: dict[str, Callable[[str], DType]] = {}
"""Readers of names with arguments, such as `fixed64(24, 16)`, by the word before the bracket."""

_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL_DTYPES if dtype is not bf16}
_BY_NAME = {dtype.name: dtype for dtype in ALL_DTYPES} | {"bfloat16": bf16}
_BY_NAME |= {numpy.name: dtype for numpy, dtype in _BY_NUMPY.items()}


def as_dtype(value: Any) -> DType:
    """The dtype meant by one of ours, by its name, or by anything that NumPy takes."""
    if isinstance(value, DType):
        return value
    if isinstance(value, str):
        if value in _BY_NAME:
            return _BY_NAME[value]
        if (family := FAMILIES.get(value.partition("(")[0])) is not None:
            return family(value)
    try:
        numpy = value if isinstance(value, np.dtype) else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        if not isinstance(value, str) and (name := str(value).rpartition(".")[2]) in _BY_NAME:
            return _BY_NAME[name]  # Another library's, such as torch.float32.
        hint = suggestion(value, _BY_NAME) if isinstance(value, str) else ""
        raise CheckError(f"{value!r:.80} is not a dtype{hint}") from None
    if (found := _BY_NUMPY.get(numpy)) is not None:
        return found
    if numpy.name not in _BY_NAME:
        raise CheckError(f"{numpy} is not supported; the dtypes are {', '.join(map(str, ALL_DTYPES))}")
    return _BY_NUMPY.setdefault(numpy, _BY_NAME[numpy.name])


def promote(*dtypes: DType) -> DType:
    """Floats go first, as in NumPy: f32 holds both a u16 and an i16, but not the i32 that those meet in."""
    return functools.reduce(_promote_pair, sorted(dtypes, key=lambda dtype: not dtype.has_nan))


def _promote_pair(first: DType, second: DType) -> DType:
    return first if first is second else first.promote_with(second)


def float_limits(dtype: DType) -> Any:
    """What `np.finfo` gives, for bf16 too."""
    if dtype is not bf16:
        return np.finfo(dtype.numpy)
    import ml_dtypes

    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def integer_limits(dtype: DType) -> tuple[int, int]:
    if dtype.is_bool or dtype.is_unsigned:
        return 0, 1 if dtype.is_bool else 2**dtype.bits - 1
    return -(2 ** (dtype.bits - 1)), 2 ** (dtype.bits - 1) - 1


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
    """A Python complex, or a bool or an int that is computed at run time. A tensor carries it.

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
        return map_parts(plain, type)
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
    if value is complex or type(value) is complex:
        return WeakType(c128)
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
    return [TensorType(f64, ())] if isinstance(type, ScalarType) and type.value is None else []


def map_parts(change: Callable[[Type], Type], type: Type) -> Type:
    """The changed type, or for a record, that with each field changed at any depth."""
    if isinstance(type, RecordType):
        return RecordType({name: map_parts(change, part) for name, part in type.fields.items()})
    return change(type)


def map_sizes(change: Callable[[Size], Size], type: Type) -> Type:
    """The type with each axis of its tensors changed."""
    return map_parts(lambda x: x.with_shape(map(change, x.shape)) if isinstance(x, TensorType) else x, type)


def named_parts(type: Type, name: str = "") -> list[tuple[str, Type]]:
    """The type itself, or for a record, each field at any depth with its dotted path."""
    if not isinstance(type, RecordType):
        return [(name, type)]
    return [each for field, part in type.fields.items() for each in named_parts(part, f"{name}.{field}")]


def leaf_names(name: str, type: Type) -> list[str]:
    """A name for each of `leaf_types`."""
    return [path for path, part in named_parts(type, name) if leaf_types(part)]
