"""The type rules of operations on Python numbers alone, which give what Python gives."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cospan.ir.op import REQUIRED
from cospan.ir.type_rules import (
    Mismatch,
    Use,
    as_tensor,
    need_dtype,
    need_rank,
    need_real,
    primitive,
    size_of,
)
from cospan.support.errors import CheckError
from cospan.types import polynomial as ring
from cospan.types.claims import Condition, decide_at_most, decide_equal
from cospan.types.dims import Size, as_poly, as_size, bounds, is_ragged, maximum, minimum, power
from cospan.types.tensors import NatType, ScalarType, TensorType, Type, WeakType, bool_, c128, f64, i64

Ratio = tuple[Size, Size]

_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "negative": operator.neg,
    "maximum": maximum,
    "minimum": minimum,
    "absolute": lambda size: maximum(size, -size),
    "power": power,
}
_SHIFTS: dict[str, Callable[..., Size]] = {
    "left_shift": lambda size, places: size * power(2, places),
    "right_shift": lambda size, places: size // power(2, places),
}
_BITWISE = {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}
_LOGIC: dict[str, Callable[..., Size]] = {
    "bitwise_and": minimum,
    "bitwise_or": maximum,
    "bitwise_xor": lambda a, b: maximum(a - b, b - a),
    "invert": lambda a: 1 - a,
}
_MARGINS: dict[str, Callable[[Size], Size]] = {
    "less": lambda gap: -gap,
    "less_equal": lambda gap: 1 - gap,
    "greater": lambda gap: gap,
    "greater_equal": lambda gap: gap + 1,
    "equal": lambda gap: 1 - maximum(gap, -gap),
    "not_equal": lambda gap: maximum(gap, -gap),
}
"""From the difference of two sizes, a size that is positive just where the comparison holds."""

_ON_RATIOS: dict[str, Callable[..., Ratio]] = {
    "add": lambda a, b, c, d: (a * d + c * b, b * d),
    "subtract": lambda a, b, c, d: (a * d - c * b, b * d),
    "multiply": lambda a, b, c, d: (a * c, b * d),
    "divide": lambda a, b, c, d: (a * d, b * c),
    "negative": lambda a, b: (-a, b),
}
_ROUNDINGS: dict[str, tuple[Callable[[float], int], Callable[[Size, Size], Size]]] = {
    "floor": (math.floor, operator.floordiv),
    "ceil": (math.ceil, lambda a, b: (a + b - 1) // b),
    "trunc": (math.trunc, lambda a, b: maximum(a, 0) // b - maximum(-a, 0) // b),
    # Half up, less one where that gives an odd number from a tie.
    "rint": (round, lambda a, b: (2 * a + b) // (2 * b) - maximum(1 - (2 * a - b) % (4 * b), 0)),
}
_MAX_DENOMINATOR = 1 << 16
_FLOAT_BITS = 1023


def is_number(type: Type) -> bool:
    return isinstance(type, NatType | ScalarType | WeakType)


def on_numbers(kind: str, use: Use, types: Sequence[Type]) -> Type | None:
    """None where the result is NumPy's, as that of `np.sqrt` is."""
    sizes = [size for type in types if (size := size_of(type)) is not None]
    are_sizes = len(sizes) == len(types)
    if kind in _MARGINS:
        return None
    if kind in _LOGIC and all(as_tensor(type).dtype is bool_ for type in types):
        use.operands = (bool_,) * len(types)
        return WeakType(bool_, _if_expressible(_LOGIC[kind], *sizes) if are_sizes else None)
    has_float = any(isinstance(type, ScalarType) for type in types)
    if has_float or kind == "divide" or (kind == "power" and _is_reciprocal(types[1])):
        return _on_floats(kind, use, types) if kind in _ARITHMETIC or kind == "divide" else None
    if are_sizes and (size := _on_sizes(kind, use, sizes)) is not None:
        return NatType(size)
    if kind not in (*_ARITHMETIC, *_SHIFTS, *_LOGIC):
        return None
    use.operands = (i64,) * len(types)
    return WeakType(i64)


def compared(kind: str, types: Sequence[Type]) -> Type:
    values = list(map(_value_of, types))
    if all(isinstance(value, int | float) for value in values):
        return WeakType(bool_, int(getattr(np, kind)(*np.array(values, object)[:, None])[0]))
    left, right = (_exact_ratio(type) for type in types)

    def truth(a: Size, b: Size, c: Size, d: Size) -> Size:
        return minimum(maximum(_MARGINS[kind](a * d - c * b), 0), 1)

    return WeakType(bool_, _if_expressible(truth, *left, *right) if left and right else None)


def require_float(use: Use, types: Sequence[Type]) -> None:
    """Python refuses an int that no float holds, and of all sizes only a power gets there."""
    for port, type in enumerate(types):
        for atom in ring.factors(as_poly(type.size)) if isinstance(type, NatType) else ():
            if atom.kind == ring.POWER and atom.hi is None:
                base, exponent = map(as_size, atom.operands)
                limit = Condition.at_most(as_size(ring.of_atom(atom)), 2**_FLOAT_BITS)
                if isinstance(base, int):
                    limit = Condition.at_most(exponent, int(_FLOAT_BITS / math.log2(abs(base))))
                use.require(limit, f"cannot hold {size_of(type)} in a float", port)


def _value_of(type: Type) -> Size | float | None:
    return type.value if isinstance(type, ScalarType) else size_of(type)


def _if_expressible(make: Callable[..., Any], *sizes: Size) -> Any:
    """None for a size that is past the limits on dims, or that has no meaning for ragged ones."""
    try:
        return make(*sizes)
    except CheckError:
        return None


def _is_reciprocal(exponent: Type) -> bool:
    """`2 ** -n` is a float. `2 ** (n - 1)` is taken for an int, as `x[:n - 1]` is taken to count from 0."""
    if (size := size_of(exponent)) is None:
        return False
    low, high = bounds(size)
    return high is not None and (low is None or (low < 0 and high <= 0))


def _on_sizes(kind: str, use: Use, sizes: list[Size]) -> Size | None:
    if kind in ("floor_divide", "remainder") and decide_equal(sizes[1], 0) is not False:
        use.require(Condition.at_most(1, sizes[1]), "divides a size by zero", 1)
    if kind == "power" or kind in _SHIFTS:
        use.require(Condition.at_most(0, sizes[1]), "shifts a size by a negative count", 1)
    if kind in _ARITHMETIC:
        return _ARITHMETIC[kind](*sizes)
    if kind in _SHIFTS:
        return _SHIFTS[kind](*sizes) if not is_ragged(sizes[0]) else None
    if kind == "invert":
        return -1 - sizes[0]
    if kind in _BITWISE and all(isinstance(size, int) for size in sizes):
        return int(_BITWISE[kind](*sizes))
    for size, mask in (sizes, sizes[::-1]) if kind == "bitwise_and" else ():
        if isinstance(mask, int) and not is_ragged(size):
            if mask >= 0 and not mask & (mask + 1):
                return size % (mask + 1)
            if mask < 0 and not ~mask & -mask:
                return size // -mask * -mask
    return None


def _on_floats(kind: str, use: Use, types: Sequence[Type]) -> Type:
    values: list[Any] = list(map(_value_of, types))
    if kind == "divide" and all(isinstance(value, int) for value in values) and values[1]:
        return ScalarType(values[0] / values[1])
    if all(isinstance(value, int | float) for value in values):
        with np.errstate(all="ignore"):
            return ScalarType(float(getattr(np, kind)(*map(float, values))))
    require_float(use, types)
    use.operands = (f64,) * len(types)
    ratios = [_exact_ratio(type) for type in types]
    if kind == "multiply" and any(isinstance(type, NatType) for type in types):
        ratios = [ratio or _share(value) for ratio, value in zip(ratios, values)]
    if kind not in _ON_RATIOS or None in ratios:
        return ScalarType()
    return ScalarType(None, _if_expressible(_ON_RATIOS[kind], *(part for r in ratios for part in r or ())))


def _exact_ratio(type: Type) -> Ratio | None:
    """A number as a quotient of sizes, if no rounding went into it."""
    if (size := size_of(type)) is not None:
        return size, 1
    if not isinstance(type, ScalarType):
        return None
    is_known = type.value is not None and math.isfinite(type.value)
    ratio = float(type.value or 0).as_integer_ratio() if is_known else type.ratio
    if ratio and isinstance(ratio[1], int) and 0 < ratio[1] <= _MAX_DENOMINATOR and ratio[1].bit_count() == 1:
        return ratio
    return None


def _share(value: object) -> Ratio | None:
    """0.8 as 4 / 5: it is so near that `0.8 * n` is whole whenever `4 * n / 5` is. 0.7 is not: try 90."""
    if not isinstance(value, float) or not math.isfinite(value):
        return None
    from fractions import Fraction  # It is slow to import, and seldom needed.

    near = Fraction(value).limit_denominator(1000)
    return near.as_integer_ratio() if abs(Fraction(value) - near) * 2**54 <= abs(near) else None


@primitive("whole", 1, rounding=REQUIRED)
def _whole(use: Use, x: Type) -> Type:
    """Python's `round`, `math.floor`, `math.ceil` and `math.trunc`."""
    if use["rounding"] not in _ROUNDINGS:
        raise Mismatch(f"rounds by {', '.join(_ROUNDINGS)}, not by {use['rounding']!r:.80}", None)
    of_float, of_ratio = _ROUNDINGS[use["rounding"]]
    if (size := size_of(x)) is not None:
        return NatType(size)
    if isinstance(x, ScalarType) and x.value is not None:
        if not math.isfinite(x.value):
            raise Mismatch(f"cannot make an integer of {x.value}")
        return NatType(of_float(x.value))
    if isinstance(x, ScalarType) and x.ratio:
        top, bottom = (-part for part in x.ratio) if decide_at_most(x.ratio[1], -1) else x.ratio
        use.require(Condition.at_most(1, bottom), "divides a size by zero")
        if (size := _if_expressible(of_ratio, top, bottom)) is not None:
            return NatType(size)
    need_real((tensor := as_tensor(x)).dtype)
    if need_dtype(tensor.dtype).is_fixed or tensor.shape or tensor.placement is not None:
        return TensorType(i64, tensor.shape)
    if tensor.dtype.is_float:
        use.operands = [f64]  # Python rounds its own floats.
    return WeakType(i64)


@primitive("as_number", 1)
def _as_number(use: Use, x: Type) -> Type:
    """A scalar as a Python float, int or bool whose value is known only at run time, as from `x.item()`."""
    tensor = as_tensor(x)
    need_rank(tensor.shape)
    if tensor.shape:
        raise Mismatch(f"needs a scalar, but gets {x}")
    dtype = need_dtype(tensor.dtype)
    if tensor.dialects:
        raise Mismatch(f"cannot make a Python number of {x}")
    if dtype.is_complex:
        return WeakType(c128)
    return ScalarType() if dtype.is_float else WeakType(bool_ if dtype is bool_ else i64)
