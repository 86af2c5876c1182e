"""Primitives on small arrays of sizes, which is what a model's shape arithmetic computes with."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.ir.op import Op
from cospan.ir.traits import Trait
from cospan.support.errors import Undecidable
from cospan.types.claims import decide_at_most, decide_equal
from cospan.types.dims import Dim, Size, maximum, minimum
from cospan.types.tensors import DType

Array = NDArray[Any]

_FINEST = 1024
"""A size times a float is taken as exact if the float is a multiple of one over this."""
_LARGEST = 1 << 16


@dataclass(frozen=True)
class Ratio:
    """A size as a float, perhaps scaled, on its way to being rounded to a size again."""

    size: Size
    divisor: int = 1


def _decided(verdict: bool | None) -> bool:
    if verdict is None:
        raise Undecidable
    return verdict


def _scaled(a: Any, b: Any) -> Any:
    ratio, number = (a, b) if isinstance(a, Ratio) else (b, a)
    if isinstance(number, Ratio) or not isinstance(ratio, Ratio):
        return _numeric(operator.mul, a, b)
    factor = Fraction(number)
    if _FINEST % (factor.denominator * ratio.divisor):
        raise Undecidable
    return Ratio(ratio.size * factor.numerator, ratio.divisor * factor.denominator)


def _divided(a: Any, b: Any) -> Any:
    if not isinstance(a, Ratio) or isinstance(b, Ratio) or a.divisor > 1 or b < 1 or b % 1:
        return _numeric(operator.truediv, a, b)
    return Ratio(a.size, int(b))


def _aligned(function: Callable[[Size, Size], Size], on_numbers: np.ufunc) -> Callable[[Any, Any], Any]:
    """A sum or a choice of floats, on their numerators over one divisor."""

    def rule(a: Any, b: Any) -> Any:
        if not isinstance(a, Ratio) and not isinstance(b, Ratio):
            return on_numbers(a, b)
        left, right = _exact(a), _exact(b)
        divisor = max(left.divisor, right.divisor)
        return Ratio(function(*(x.size * (divisor // x.divisor) for x in (left, right))), divisor)

    return rule


def _exact(value: Any) -> Ratio:
    """Thirds and large numbers would be rounded as they are added."""
    if not isinstance(value, Ratio) and abs(value) <= _LARGEST:
        value = Ratio(*float(value).as_integer_ratio())
    if not isinstance(value, Ratio) or _FINEST % value.divisor:
        raise Undecidable
    return value


def _numeric(function: Callable[..., Any], *values: Any) -> Any:
    if any(isinstance(value, Ratio) for value in values):
        raise Undecidable
    return function(*values)


def _cast(value: Any, dtype: DType) -> Any:
    if dtype.bits < 32 and not dtype.is_bool:
        raise Undecidable
    if dtype.is_float:
        return Ratio(value) if isinstance(value, Dim) else value
    size, divisor = (value.size, value.divisor) if isinstance(value, Ratio) else (value, 1)
    if not isinstance(size, Dim):
        return bool(size) if dtype.is_bool else int(size / divisor if divisor > 1 else size)
    if dtype.is_bool:
        return not _decided(decide_equal(size, 0))
    if (divisor > 1 or dtype.is_unsigned) and not decide_at_most(0, size):
        raise Undecidable
    return size // divisor


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "negative": operator.neg,
    "maximum": maximum,
    "minimum": minimum,
    "absolute": lambda a: maximum(a, -a),
    "equal": lambda a, b: _decided(decide_equal(a, b)),
    "not_equal": lambda a, b: not _decided(decide_equal(a, b)),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "add": _aligned(operator.add, np.add),
    "subtract": _aligned(operator.sub, np.subtract),
    "maximum": _aligned(maximum, np.maximum),
    "minimum": _aligned(minimum, np.minimum),
    "multiply": _scaled,
    "divide": _divided,
    "floor": lambda a: Ratio(a.size // a.divisor) if isinstance(a, Ratio) else np.floor(a),
    "ceil": lambda a: Ratio(-(-a.size // a.divisor)) if isinstance(a, Ratio) else np.ceil(a),
}


def is_symbolic(array: Array) -> bool:
    return array.dtype.kind == "O"


def settled(value: Any, dtype: DType) -> Array:
    """The values as an array of this dtype, unless some are symbolic."""
    array = np.asarray(value)
    if is_symbolic(array) and any(isinstance(each, Dim | Ratio) for each in array.flat):
        return array
    return array.astype(dtype.numpy, copy=False)


def converted(array: Array, dtype: DType) -> Array:
    if not is_symbolic(array):
        return array.astype(dtype.numpy, copy=False)
    return settled(np.frompyfunc(lambda value: _cast(value, dtype), 1, 1)(array), dtype)


def apply(op: Op, impl: Callable[..., Any], args: Sequence[Array], takes: DType, gives: DType) -> Any:
    """A primitive on operands of which some are symbolic. Raises Undecidable where it cannot tell."""
    kind = op.kind
    if kind == "cast":
        return converted(args[0], gives)
    selector = {"gather": 1, "where": 0}.get(kind)
    if selector is not None and not is_symbolic(args[selector]):
        return impl(*(x if port == selector else x.astype(object) for port, x in enumerate(args)))
    objects = [x.astype(object) for x in args]
    if op.has(Trait.LAYOUT) or (kind in ("sum", "prod") and takes.is_signed):
        return impl(*objects)
    table = _ON_INTEGERS if takes.is_signed else _ON_FLOATS if takes.is_float else {}
    if kind not in table:
        raise Undecidable
    return np.frompyfunc(table[kind], len(args), 1)(*objects)
