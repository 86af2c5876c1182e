"""Elementwise arithmetic, tests, rounding and selection."""

import math
from typing import Any

from cospan.frontend import control
from cospan.frontend.definitions import definition
from cospan.frontend.promotion import MIXED_PORTS
from cospan.frontend.wire import Wire, emit
from cospan.ir.op import lookup, with_trait
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, need_dtype
from cospan.library.basics import (
    absolute,
    arctan2,
    broadcast,
    broadcast_shape,
    by_parts,
    cast,
    conjugated,
    count,
    differs,
    dtype_of,
    equals,
    float_dtype,
    greatest,
    is_complex,
    is_integer,
    least,
    parts,
    positions,
    power,
    ranked,
    real_only,
    result_dtype,
    rint,
    scalar,
    shape_of,
    tensor,
    trunc,
    where,
    working,
)
from cospan.library.elementary import BINARY, UNARY
from cospan.library.selecting import nonzero
from cospan.library.signatures import box, defined, offer_box, offered
from cospan.support.errors import TraceError
from cospan.types.tensors import (
    DType,
    NatType,
    TensorType,
    as_dtype,
    bool_,
    c128,
    f16,
    f64,
    float_limits,
    i8,
    integer_limits,
)

_UNARY_TEST, _BINARY_TEST = (signature.replace("!", "") for signature in (UNARY, BINARY))
_OTHER_NAMES = {
    "absolute": "abs",
    "arctan2": "atan2",
    "divide": "true_divide",
    "invert": "bitwise_not bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "power": "pow",
    "remainder": "mod",
    "right_shift": "bitwise_right_shift",
}

for _kind in with_trait(Trait.UFUNC):
    _signature = (
        UNARY
        if lookup(_kind).inputs == 1
        else _BINARY_TEST
        if lookup(_kind).traits & Trait.COMPARISON
        else BINARY
    )
    offer_box(_kind, _signature, _OTHER_NAMES.get(_kind, ""))
offer_box("bitcast", "x; dtype")
offer_box("multiply_high", "x1 x2")


@offered("x; dtype order casting subok copy device", "astype")
def _cast(x: Any, *, dtype: Any, casting: str = "unsafe") -> Wire:
    if casting not in ("unsafe", "same_kind"):
        raise TraceError(f"astype does not support casting={casting!r}")
    return box("cast" if casting == "unsafe" else "cast_same_kind", x, dtype=dtype)


@offered("condition x? y?")
def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    if x is None or y is None:
        raise TraceError("np.where takes a mask alone, or with both x and y")
    return emit("where", condition, x, y)


def _not_bool(x: Wire) -> Wire:
    return cast(x, i8) if dtype_of(x) is bool_ else tensor(x)


@defined(UNARY)
def positive(x: Wire) -> Wire:
    if dtype_of(x) is bool_:
        raise Mismatch("is not defined on bools")
    return x


@defined(UNARY, "conj")
def conjugate(x: Wire) -> Wire:
    return conjugated(_not_bool(x))


@defined("x")
def stop_gradient(x: Wire, *, statistic: bool = False) -> Wire:
    """`statistic` says that it is a running statistic, which a gradient may leave out."""
    return x


@defined("a; order subok")
def copy(x: Wire) -> Wire:
    return tensor(x)


@offered("a; dtype like")
def ascontiguousarray(x: Any, *, dtype: Any = None) -> Wire:
    return box("atleast", x if dtype is None else box("cast", x, dtype=dtype), ndim=1)


@defined("val|x")
def real(x: Wire) -> Wire:
    return emit("real_part", x) if is_complex(x) else tensor(x)


@defined("val|x")
def imag(x: Wire) -> Wire:
    return emit("imag_part", x) if is_complex(x) else emit("zeros_like", x)


@defined("z; deg")
def angle(z: Wire, *, deg: bool = False) -> Wire:
    radians = arctan2(imag(z), real(z))
    return radians * (180 / math.pi) if deg else radians


@defined("x")
def isreal(x: Wire) -> Wire:
    return equals(imag(x), 0)


@defined("x")
def iscomplex(x: Wire) -> Wire:
    return differs(imag(x), 0)


def _breadth(dtype: DType) -> int:
    """Each of these kinds holds the values of those before it."""
    return [dtype.is_bool, dtype.is_unsigned, dtype.is_signed, dtype.is_real, dtype.is_complex].index(True)


@definition
def cast_same_kind(x: Wire, *, dtype: DType) -> Wire:
    """A cast that may lose range or precision, but not a fraction or a sign."""
    if _breadth(need_dtype(dtype_of(x))) > _breadth(need_dtype(dtype)) and not isinstance(x.type, NatType):
        raise Mismatch(f"cannot store {dtype_of(x)} as {dtype}: use astype, or write x = x + y for x += y")
    return cast(x, dtype)


@defined(UNARY)
def square(x: Wire) -> Wire:
    x = _not_bool(x)
    return x * x


@definition
def squared(x: Wire) -> Wire:
    """`x ** 2`, which makes an array of bools i8, and a scalar bool i64."""
    if isinstance(x.type, TensorType) and dtype_of(x) is bool_:
        x = cast(x, i8) if len(shape_of(x)) > 1 or ranked(x) else x
    return power(x, 2)


@definition
def rooted(x: Wire) -> Wire:
    """`x ** 0.5`, which on floats is `sqrt`. The power of a half differs at -inf and -0.0."""
    return emit("sqrt", x) if isinstance(x.type, TensorType) and dtype_of(x).has_nan else power(x, 0.5)


@defined(UNARY)
def reciprocal(x: Wire) -> Wire:
    x = _not_bool(x)
    return where(equals(absolute(x), 1), x, 0) if is_integer(x) else 1 / x


@defined(_BINARY_TEST)
def float_power(x: Wire, exponent: Wire) -> Wire:
    dtype = c128 if is_complex(x) or is_complex(exponent) else f64
    return power(cast(x, dtype), cast(exponent, dtype))


@defined(_UNARY_TEST)
def isnan(x: Wire) -> Wire:
    return differs(x, x)


@defined(_UNARY_TEST)
def isinf(x: Wire) -> Wire:
    if is_complex(x):
        return logical_or(*map(isinf, parts(x)))
    return differs(x, x) if is_integer(x) else equals(absolute(x), math.inf)


@defined(_UNARY_TEST)
def isfinite(x: Wire) -> Wire:
    if is_complex(x):
        return logical_and(*map(isfinite, parts(x)))
    return equals(x, x) if is_integer(x) else absolute(x) < math.inf


@defined("x; out")
def isposinf(x: Wire) -> Wire:
    real_only(x)
    return equals(x, math.inf)


@defined("x; out")
def isneginf(x: Wire) -> Wire:
    real_only(x)
    return equals(x, -math.inf)


@defined(_UNARY_TEST)
def signbit(x: Wire) -> Wire:
    dtype = need_dtype(dtype_of(x))
    signed = emit("bitcast", tensor(x), dtype=as_dtype(f"i{dtype.bits}")) if dtype.is_float else x
    return emit("less", signed, 0)


@defined(BINARY)
def copysign(x: Wire, signs: Wire) -> Wire:
    real_only(x, signs)
    size = absolute(cast(x, float_dtype(x, signs)))
    return where(signbit(signs), -size, size)


@defined(_UNARY_TEST)
def logical_not(x: Wire) -> Wire:
    return ~cast(x, bool_)


def truth(x: Wire) -> Wire:
    return x if dtype_of(x) is bool_ else differs(x, 0)


@defined(_BINARY_TEST)
def logical_and(a: Wire, b: Wire) -> Wire:
    return truth(a) & truth(b)


@defined(_BINARY_TEST)
def logical_or(a: Wire, b: Wire) -> Wire:
    return truth(a) | truth(b)


@defined(_BINARY_TEST)
def logical_xor(a: Wire, b: Wire) -> Wire:
    return truth(a) ^ truth(b)


@defined(BINARY, traits=Trait.CHOOSES)
def fmax(a: Wire, b: Wire) -> Wire:
    return where(isnan(a), b, where(isnan(b), a, greatest(a, b)))


@defined(BINARY, traits=Trait.CHOOSES)
def fmin(a: Wire, b: Wire) -> Wire:
    return where(isnan(a), b, where(isnan(b), a, least(a, b)))


@defined(BINARY)
def fmod(a: Wire, b: Wire) -> Wire:
    real_only(a, b)
    dtype = result_dtype(a, b)
    a, b = cast(a, dtype), cast(b, dtype)
    if not is_integer(a):
        return copysign(absolute(a) % absolute(b), a)
    rest = a % b
    return where(differs(rest, 0) & ((a < 0) ^ (b < 0)), rest - b, rest)


@defined(BINARY, outputs=2)
def _divmod(a: Wire, b: Wire) -> tuple[Wire, Wire]:
    return a // b, a % b


@defined(UNARY, outputs=2)
def modf(x: Wire) -> tuple[Wire, Wire]:
    x = cast(x, float_dtype(x))
    return copysign(where(isinf(x), 0, x - trunc(x)), x), trunc(x)


@offered("x; out")
def fix(x: Any) -> Wire:
    return trunc(x)


@defined("a|x; decimals out", "around")
def _round(x: Wire, *, decimals: int = 0) -> Wire:
    if is_complex(x):
        return by_parts(lambda part: _round(part, decimals), x)
    dtype = f16 if dtype_of(x) is bool_ else dtype_of(x)
    if abs(count("decimals", decimals, None)) > 308:
        raise Mismatch(f"rounds to at most 308 decimals, not {decimals}", None)
    if decimals and dtype_of(x) is bool_:
        raise Mismatch("cannot round bools to decimals")
    if dtype.is_integer and decimals >= 0:
        return tensor(x)
    x, scale = cast(x, f64 if dtype.is_integer else dtype), 10.0 ** abs(decimals)
    if not decimals:
        return rint(x)
    return cast(rint(x * scale) / scale if decimals > 0 else rint(x / scale) * scale, dtype)


@definition(name="clip")
def _clip(x: Wire, low: Wire, high: Wire) -> Wire:
    x = tensor(x)
    return least(greatest(x, _within(low, x)), _within(high, x))


def _within(bound: Wire, x: Wire) -> Any:
    """A Python int that an integer dtype cannot hold clips nothing."""
    if dtype_of(x).is_integer and isinstance(bound.type, NatType) and isinstance(bound.type.size, int):
        low, high = integer_limits(dtype_of(x))
        return min(max(bound.type.size, low), high)
    return bound


@offered("a|x min|a_min? max|a_max?; out")
def clip(x: Any, low: Any = None, high: Any = None) -> Wire:
    if low is None:
        return copy(x) if high is None else least(x, high)
    return greatest(x, low) if high is None else box("clip", x, low, high)


@defined("x; copy nan posinf neginf", traits=Trait.CHOOSES)
def nan_to_num(
    x: Wire, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Wire:
    if is_complex(x):
        return by_parts(lambda part: nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf), x)
    if not need_dtype(dtype_of(x)).is_float:
        return tensor(x)
    largest, x = float(float_limits(dtype_of(x)).max), tensor(x)
    high = largest if posinf is None else scalar("posinf", posinf)
    low = -largest if neginf is None else scalar("neginf", neginf)
    return where(isnan(x), scalar("nan", nan), where(isposinf(x), high, where(isneginf(x), low, x)))


@defined("a b; rtol atol equal_nan")
def isclose(a: Wire, b: Wire, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Wire:
    b = b * 1.0 if is_integer(b) else b
    dtype = working(result_dtype(a, b))
    a, b = cast(a, dtype), cast(b, dtype)
    near = absolute(a - b) <= scalar("atol", atol) + scalar("rtol", rtol) * absolute(b)
    close: Wire = near & isfinite(b) | equals(a, b)
    return close | isnan(a) & isnan(b) if equal_nan else close


@definition(name="select", traits=Trait.CHOOSES)
def _select(default: Wire, *cases: Wire) -> Wire:
    """Each case is a condition and then its choice. The first that holds wins."""
    if not cases or len(cases) % 2:
        raise Mismatch("needs a default, and a choice after each of its conditions", None)
    result = cast(default, result_dtype(default, *cases[1::2]))
    for port in reversed(range(0, len(cases), 2)):
        if dtype_of(cases[port]) is not bool_:
            raise Mismatch(f"needs bools as its conditions, but gets {dtype_of(cases[port])}", port + 1)
        result = where(cases[port], cases[port + 1], result)
    return result


@offered("condlist choicelist default?")
def select(conditions: Any, choices: Any, default: Any = 0) -> Wire:
    if len(conditions) != len(choices):
        raise TraceError(f"select has {len(conditions)} conditions, but {len(choices)} choices")
    return box("select", default, *(wire for case in zip(conditions, choices) for wire in case))


def _integers(a: Wire, b: Wire) -> list[Wire]:
    if not (dtype := need_dtype(result_dtype(a, b))).is_integer:
        raise Mismatch(f"needs integers, but gets {dtype}")
    return [cast(a, dtype), cast(b, dtype)]


@definition
def common_divisor(a: Wire, b: Wire) -> Wire:
    """Euclid's algorithm, for as many rounds as the dtype can need, so that no element waits on another."""

    def step(pair: list[Wire], _: Wire) -> tuple[list[Wire], None]:
        a, b = pair
        return [where(equals(b, 0), a, b), a % b], None

    # Neighbouring Fibonacci numbers take longest, at 1.44 rounds a bit. The first rounds only order the pair.
    (divisor, _), _ = control.scan(step, [a, b], positions(dtype_of(a).bits * 3 // 2 + 2))
    return absolute(divisor)


@defined(BINARY)
def gcd(a: Wire, b: Wire) -> Wire:
    a, b = _integers(a, b)
    shape = broadcast_shape(ranked(a), ranked(b))
    divisor: Wire = common_divisor(broadcast(a, shape), broadcast(b, shape))
    return divisor


@defined(BINARY)
def lcm(a: Wire, b: Wire) -> Wire:
    a, b = _integers(a, b)
    result: Wire = absolute(a // gcd(a, b)) * absolute(b)
    return result


MIXED_PORTS.update(gcd=slice(None), lcm=slice(None))
