"""Element types, and how they mix."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from cospan.support.errors import CheckError, suggestion

if TYPE_CHECKING:
    from cospan.types.tensors import TensorType


_QUESTIONS = {
    "is_float": "f",
    "is_bool": "b",
    "is_integer": "iu",
    "is_unsigned": "u",
    "is_signed": "i",
    "is_fixed": "x",
    "is_integral": "biu",
    "is_real": "fx",
    "is_unknown": "?",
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
    """Whether its values can vary smoothly, as floats and fixed point do."""
    is_unknown: bool

    def _classify(self, kind: str) -> None:
        """Plain attributes, since passes ask these of every wire."""
        vars(self).update({question: kind in kinds for question, kinds in _QUESTIONS.items()})

    def __getitem__(self, dims: Any) -> TensorType:
        """The type of tensors with these dims: `f32["b", 64]`, `f32[..., 64]`, `f32[()]`."""
        from cospan.types.tensors import tensor_type

        return tensor_type(self, dims if isinstance(dims, tuple | list) else (dims,))

    __iter__ = None  # Or Python would iterate through `__getitem__` for ever.


@dataclass(frozen=True, eq=False, repr=False)
class DType(_ElementType):
    """An element type. Its `kind` is "b", "i", "u" or "f" as in NumPy, or "x" for fixed point."""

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


def _native(name: str, scalar: type, kind: str) -> DType:
    return DType(name, np.dtype(scalar), kind, np.dtype(scalar).itemsize * 8)


bool_ = _native("bool", np.bool_, "b")
i8, i16, i32, i64 = (_native(f"i{n}", getattr(np, f"int{n}"), "i") for n in (8, 16, 32, 64))
u8, u16, u32, u64 = (_native(f"u{n}", getattr(np, f"uint{n}"), "u") for n in (8, 16, 32, 64))
f16, f32, f64 = (_native(f"f{n}", getattr(np, f"float{n}"), "f") for n in (16, 32, 64))
bf16 = _native("bf16", ml_dtypes.bfloat16, "f")

DTYPES = (bool_, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64)

FAMILIES: dict[str, Callable[[str], DType]] = {}
"""Readers of names with arguments, such as `fixed64(24, 16)`, by the word before the bracket."""

_BY_NAME = {dtype.name: dtype for dtype in DTYPES} | {dtype.numpy.name: dtype for dtype in DTYPES}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}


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
    found = _BY_NUMPY.get(numpy) or _BY_NAME.get(numpy.name)
    if found is None:
        raise CheckError(f"{numpy} is not supported; the dtypes are {', '.join(map(str, DTYPES))}")
    return found


def promote(*dtypes: DType) -> DType:
    """Floats go first, as in NumPy: f32 holds both a u16 and an i16, but not the i32 that those meet in."""
    return functools.reduce(_promote_pair, sorted(dtypes, key=lambda dtype: not dtype.is_float))


def _promote_pair(first: DType, second: DType) -> DType:
    return first if first is second else first.promote_with(second)


def float_limits(dtype: DType) -> Any:
    """What `np.finfo` gives, for bf16 too."""
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def integer_limits(dtype: DType) -> tuple[int, int]:
    return (
        (0, 2**dtype.bits - 1) if dtype.is_unsigned else (-(2 ** (dtype.bits - 1)), 2 ** (dtype.bits - 1) - 1)
    )
