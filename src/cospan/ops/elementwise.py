"""The elementwise primitives, with NumPy's broadcasting and promotion."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cospan.ir.op import REQUIRED, Op, Primitive, declare
from cospan.ir.rules import Curve, Derivative, Value
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank, Use, as_tensor, need_dtype, need_real
from cospan.ops import numerics
from cospan.ops.numbers import compared, is_number, on_numbers, require_float
from cospan.ops.rules import (
    EACH,
    FIRST,
    TOGETHER,
    Context,
    bell,
    conjugate,
    copies,
    curved,
    equal,
    finite,
    has_infinities,
    per_element,
    pointwise,
    power,
    slope,
)
from cospan.types.claims import Condition
from cospan.types.tensors import (
    DType,
    DtypeVar,
    NatType,
    ScalarType,
    TensorType,
    Type,
    WeakType,
    as_dtype,
    bool_,
    c64,
    c128,
    f16,
    f64,
    float_limits,
    i8,
    i64,
    integer_limits,
    promote,
    u64,
)

_ON_PYTHON_COMPLEX = ("add", "subtract", "multiply", "divide", "power", "negative", "absolute")


def common_dtype(types: Sequence[Type]) -> Any:
    """NumPy's result type, in which Python numbers are weak."""
    if any(type(each) is WeakType and each.dtype.is_complex for each in types):
        rest = [each for each in types if not is_number(each)]
        return c64.promote_with(need_dtype(common_dtype([*rest, ScalarType()])))
    if any(type(each) is TensorType and (each.dtype.is_integer or each.dtype.is_inexact) for each in types):
        types = [type for type in types if not isinstance(type, WeakType)]
    strong: list[Any] = list(dict.fromkeys(t.dtype for t in types if isinstance(t, TensorType)))
    has_float = any(isinstance(type, ScalarType) for type in types)
    if not strong:
        return f64 if has_float else i64
    if any(isinstance(dtype, DtypeVar) for dtype in strong):
        variable, *others = sorted(strong, key=lambda dtype: not isinstance(dtype, DtypeVar))
        if others := [other for other in others if other is not bool_]:
            raise NeedsRank("the dtype of its input", (variable, others[0]))
        return _floating(variable) if any(not isinstance(t, TensorType) for t in types) else variable
    dtype = promote(*strong)
    if has_float and dtype.is_integral:
        return f64
    return i64 if dtype is bool_ and any(isinstance(type, NatType) for type in types) else dtype


def _floating(dtype: Any) -> Any:
    if dtype.is_unknown:
        raise NeedsRank("the dtype of its input", (DtypeVar("", floating=True), dtype))
    return dtype if dtype.is_inexact else f16.promote_with(dtype)


def require_fit(use: Use, types: Sequence[Type], dtype: DType) -> None:
    """NumPy refuses a Python int that its dtype cannot hold."""
    if dtype.has_nan:
        require_float(use, types)
    for port, type in enumerate(types):
        if isinstance(type, NatType) and dtype.is_integer:
            low, high = integer_limits(dtype)
            cause = f"cannot hold {type.size} in {dtype}"
            if isinstance(type.size, int) or dtype.bits < 64:
                use.require(Condition.at_most(type.size, high), cause, port)
            if isinstance(type.size, int) or dtype is not i64:
                use.require(Condition.at_most(low, type.size), cause, port)


def _loop_dtype(op: Op, on_bools: DType | None, types: Sequence[Type]) -> Any:
    """The dtype in which NumPy computes."""
    dtype = common_dtype(types)
    if op.has(Trait.FLOATING) and not dtype.is_complex:
        floats = [t.with_dtype(_floating(t.dtype)) if isinstance(t, TensorType) else t for t in types]
        weak_only = not any(isinstance(t, TensorType) for t in types)
        return (
            _floating(dtype)
            if weak_only or any(t is f for t, f in zip(types, floats))
            else common_dtype(floats)
        )
    if op.kind == "divide":
        return f64 if dtype.is_integral else _floating(dtype)
    if op.has(Trait.BITWISE) and not need_dtype(dtype).is_integral:
        raise Mismatch(f"needs integers or bools, but gets {dtype}")
    if dtype is bool_ and on_bools is None:
        raise Mismatch("is not defined on bools: use ^ or ~, or cast them")
    return on_bools if dtype is bool_ else dtype


def _elementwise(on_bools: DType | None, use: Use, *types: Type) -> Type:
    kind, are_numbers = use.op.kind, all(map(is_number, types))
    is_complex = any(isinstance(type, TensorType) and type.dtype.is_complex for type in types)
    for port, type in enumerate(types) if is_complex and use.op.has(Trait.REAL_ONLY) else ():
        need_real(as_tensor(type, port).dtype, port)
    if are_numbers and is_complex and kind in _ON_PYTHON_COMPLEX:
        use.operands = (c128,) * len(types)
        return ScalarType() if kind == "absolute" else WeakType(c128)
    if are_numbers and not is_complex and (number := on_numbers(kind, use, types)) is not None:
        return number
    shape = use.broadcast([as_tensor(type, port).shape for port, type in enumerate(types)])
    dtype = _loop_dtype(use.op, on_bools, types)
    if use.op.has(Trait.COMPARISON):
        use.operands = _compared(types, dtype)
        return compared(kind, types) if are_numbers else TensorType(bool_, shape)
    require_fit(use, types, dtype)
    use.operands = (dtype,) * len(types)
    return TensorType(dtype.part if is_complex and kind == "absolute" else dtype, shape)


def _compared(types: Sequence[Type], dtype: Any) -> tuple[DType, ...]:
    """Integers compare exactly, even where no one dtype holds both sides."""
    if any(not as_tensor(type).dtype.is_integer for type in types):
        return dtype, dtype
    if dtype.is_integer and WeakType(i64) not in types:
        low, high = integer_limits(dtype)
        sizes = [type.size for type in types if isinstance(type, NatType)]
        if all(isinstance(size, int) and low <= size <= high for size in sizes):
            return dtype, dtype
        if any(isinstance(size, int) and not -(2**63) <= size < 2**64 for size in sizes):
            return f64, f64

    def widest(type: Type) -> DType:
        large = isinstance(type, NatType) and isinstance(type.size, int) and type.size >= 2**63
        return u64 if large or as_tensor(type).dtype is u64 else i64

    return tuple(map(widest, types))


def _ufunc(
    name: str,
    traits: int = 0,
    derivative: Derivative | None = None,
    *,
    on_bools: DType | None = bool_,
    linear: Sequence[slice] = (),
    infer: Callable[..., Type] | None = None,
    impl: Callable[..., Any] | None = None,
    decompose: Callable[..., Any] | None = None,
) -> None:
    """Declares NumPy's ufunc of this name. `on_bools` is the dtype in which it computes those, if it does."""
    function = impl or getattr(np, name)
    declare(
        Primitive(
            name,
            getattr(function, "nin", 1),
            traits=Trait.ELEMENTWISE | Trait.UFUNC | traits,
            infer=infer or partial(_elementwise, on_bools),
            impl=lambda: function,
            derivative=derivative,
            linear=linear,
            decompose=decompose,
        )
    )


def _same(ctx: Context, d: Value) -> Value:
    return d


def _negated(ctx: Context, d: Value) -> Value:
    return -d


def _times_operand(port: int, ctx: Context, d: Value) -> Value:
    known = ctx.constant(port)
    is_finite = known is not None and np.isfinite(known).all()
    return d * ctx.inputs[port] if is_finite else ctx.times(d, ctx.inputs[port])


def _by_dividend(ctx: Context, d: Value) -> Value:
    known = ctx.constant(1)
    return d / ctx.inputs[1] if known is not None and (abs(known) > 0).all() else ctx.over(d, ctx.inputs[1])


def _by_base(ctx: Context, d: Value) -> Value | None:
    (base, exponent), known = ctx.inputs, ctx.constant(1)
    if known is None or known.ndim:
        # 0 ** 0 is 1 on both sides, so its slope is 0 and not 0 times infinity.
        lowered = ctx.where(equal(base, 0) & equal(exponent, 0), 1, exponent - 1)
        return ctx.times(d, exponent * power(base, lowered))
    if known == 0 or known == 1:
        return d if known else None
    return ctx.times(d, exponent * (base if known == 2 else power(base, known.item() - 1.0)))


def _by_exponent(ctx: Context, d: Value) -> Value:
    return ctx.times(d, ctx.y * np.log(ctx.where(equal(ctx.x, 0), 1, finite(ctx.x))))


def _unless_beaten(beaten: np.ufunc) -> Derivative:
    """The winner takes all, and a tie is shared."""

    def share(port: int, ctx: Context, d: Value) -> Value:
        own, other = ctx.inputs[port], ctx.inputs[1 - port]
        return ctx.where(beaten(own, other), 0, ctx.where(equal(own, other), d * 0.5, d))

    return pointwise(partial(share, 0), partial(share, 1), widens=False)


def _by_coordinate(port: int, ctx: Context, d: Value) -> Value:
    rise, run = ctx.inputs
    length = ctx.emit("hypot", rise, run)  # Its square could overflow or vanish.
    length = ctx.where(equal(length, 0), 1, length)
    return ctx.times(d, finite(-rise if port else run) / length / length)


def _absolute_slope(x: Value, y: Value) -> Value:
    """For a complex number, the cast of a tangent to the result's dtype then takes the real part."""
    phase: Value = np.sign(x)
    return conjugate(phase)


def _by_phase(ctx: Context, d: Value, backwards: bool) -> Value | None:
    """The sign of a complex number turns with it, and that of a real number is flat."""
    if not ctx.x.type.dtype.is_complex:
        return None
    turned = conjugate(ctx.y * ctx.y * d) if backwards else ctx.y * ctx.y * conjugate(d)
    return ctx.where(equal(ctx.x, 0), 0, (d - turned) / (2 * ctx.where(equal(ctx.x, 0), 1, abs(ctx.x))))


_PHASE = Derivative(lambda ctx, d: [_by_phase(ctx, d, True)], lambda ctx, ds: _by_phase(ctx, ds[0], False))


def _tanh_slope(x: Value, y: Value) -> Value:
    """Fixed point has no tails to keep, and there an exponential is dear."""
    return 4 * bell(2 * abs(x)) if has_infinities(x) else 1 - y * y


def _erf_slope(x: Value, y: Value) -> Value:
    density: Value = np.exp(-(x * x))
    return 2 / math.sqrt(math.pi) * density


def _on_floats(use: Use, *types: Type) -> Type:
    result = as_tensor(_elementwise(bool_, use, *types))
    if result.dtype.is_fixed:
        raise Mismatch(f"needs floats, but gets {result.dtype}")
    return result


def _next_after(x: Any, toward: Any) -> Any:
    """Adds a little over half a unit in the last place, and lets that round (Rump et al., 2009).

    It reads no bits, which not every target can. Small numbers are scaled up, so the step does not underflow.
    """
    limits = float_limits(x.type.dtype)
    unit, tiny, largest = float(limits.eps) / 2, float(limits.tiny), float(limits.max)
    direction = np.sign(toward - x)

    def stepped(value: Any) -> Any:
        return value + direction * np.maximum(abs(value) * (unit + 2 * unit * unit), 2 * tiny)

    moved = np.where(abs(x) < 1, stepped(x / unit) * unit, stepped(x))
    moved = np.where(abs(x) > largest, direction * -largest, np.where(moved == 0, x * 0, moved))
    return np.where(x == toward, x if x.dtype == np.float16 else toward, moved)  # NumPy's choice of zero.


_ELEMENTARY = Trait.FLOATING | Trait.MACHINE_DEPENDENT
_BOUNDED = _ELEMENTARY | Trait.WITHIN_ONE
_BITWISE = Trait.BITWISE | Trait.FLAT
_REAL = Trait.REAL_ONLY
_COMPARISON = Trait.COMPARISON | Trait.FLAT

_ufunc("add", Trait.ADDS | Trait.COMMUTATIVE, pointwise(_same, _same, passes_on=True), linear=TOGETHER)
_ufunc("subtract", Trait.ADDS, pointwise(_same, _negated, passes_on=True), linear=TOGETHER, on_bools=None)
_ufunc(
    "multiply",
    Trait.COMMUTATIVE,
    pointwise(partial(_times_operand, 1), partial(_times_operand, 0)),
    linear=EACH,
)
_ufunc(
    "divide",
    Trait.DIVIDES,
    pointwise(_by_dividend, lambda ctx, d: ctx.times(d, -ctx.y / ctx.inputs[1])),
    linear=FIRST,
)
_ufunc("floor_divide", Trait.DIVIDES | Trait.FLAT | _REAL, on_bools=i8)
_ufunc(
    "remainder",
    Trait.DIVIDES | _REAL,
    pointwise(_same, lambda ctx, d: ctx.times(d, -(ctx.x // ctx.inputs[1]))),
    on_bools=i8,
)
_ufunc(
    "power",
    Trait.EXPONENTIAL | Trait.MAY_RAISE | Trait.MACHINE_DEPENDENT,
    pointwise(_by_base, _by_exponent),
    on_bools=i8,
)
# These two are not commutative: their choice between 0.0 and -0.0 depends on the order.
_ufunc("maximum", _REAL, _unless_beaten(np.less))
_ufunc("minimum", _REAL, _unless_beaten(np.greater))
_ufunc("negative", 0, pointwise(_negated, passes_on=True), linear=FIRST, on_bools=None)
_ufunc("absolute", 0, slope(_absolute_slope, widens=False))
# In bf16 itself the sign of -0.0 would be -0.0, where every float of NumPy's gives 0.0.
_ufunc("sign", Trait.WITHIN_ONE | Trait.FLAT, _PHASE, on_bools=None, impl=numerics.widened(np.sign))
_ufunc("floor", Trait.ROUNDS_AWAY | Trait.FLAT | _REAL)
_ufunc("ceil", Trait.ROUNDS_AWAY | Trait.FLAT | _REAL)
_ufunc("trunc", Trait.FLAT | _REAL)

_ufunc("sqrt", Trait.FLOATING, pointwise(lambda ctx, d: ctx.over(d, 2 * ctx.y)))
_ufunc("exp", _ELEMENTARY | Trait.EXPONENTIAL, slope(lambda x, y: y))
_ufunc("expm1", _ELEMENTARY | Trait.EXPONENTIAL, slope(lambda x, y: np.exp(x)))
_ufunc("log", _ELEMENTARY, pointwise(lambda ctx, d: ctx.over(d, ctx.x)))
_ufunc("log1p", _ELEMENTARY, pointwise(lambda ctx, d: ctx.over(d, 1 + ctx.x)))
_ufunc("tanh", _BOUNDED, curved(Curve(_tanh_slope, lambda x, y, s: -2 * y * s)))
_ufunc("erf", _BOUNDED | _REAL, curved(Curve(_erf_slope, lambda x, y, s: x * s * -2)), impl=numerics.erf)
_ufunc("sin", _BOUNDED, slope(lambda x, y: np.cos(x)))
_ufunc("cos", _BOUNDED, slope(lambda x, y: -np.sin(x)))
_ufunc("rint", Trait.ROUNDS_AWAY | Trait.FLOATING | Trait.FLAT)
_ufunc("arctan2", _ELEMENTARY | _REAL, pointwise(partial(_by_coordinate, 0), partial(_by_coordinate, 1)))
_ufunc("nextafter", Trait.FLOATING | _REAL, infer=_on_floats, decompose=_next_after)

_ufunc("bitwise_and", _BITWISE | Trait.COMMUTATIVE)
_ufunc("bitwise_or", _BITWISE | Trait.COMMUTATIVE)
_ufunc("bitwise_xor", _BITWISE | Trait.COMMUTATIVE)
_ufunc("invert", _BITWISE)
_ufunc("left_shift", _BITWISE, on_bools=i8)
_ufunc("right_shift", _BITWISE, on_bools=i8)

_ufunc("equal", _COMPARISON | Trait.COMMUTATIVE)
_ufunc("not_equal", _COMPARISON | Trait.COMMUTATIVE)
_ufunc("less", _COMPARISON | _REAL)
_ufunc("less_equal", _COMPARISON | _REAL)
_ufunc("greater", _COMPARISON | _REAL)
_ufunc("greater_equal", _COMPARISON | _REAL)


def _where(use: Use, *types: Type) -> Type:
    shape = use.broadcast([as_tensor(type, port).shape for port, type in enumerate(types)])
    dtype = common_dtype(types[1:])
    use.operands = (bool_, dtype, dtype)
    return TensorType(dtype, shape)


declare(
    Primitive(
        "where",
        3,
        traits=Trait.ELEMENTWISE,
        infer=_where,
        impl=lambda: np.where,
        derivative=pointwise(
            None, lambda ctx, d: ctx.where(ctx.x, d, 0), lambda ctx, d: ctx.where(ctx.x, 0, d), passes_on=True
        ),
        linear=[slice(1, 3)],
    )
)


def _dtype_attribute(use: Use) -> Any:
    if not isinstance(use["dtype"], DtypeVar):
        use.attrs["dtype"] = as_dtype(use["dtype"])
    return use["dtype"]


def _cast(use: Use, x: Type) -> Type:
    dtype = _dtype_attribute(use)
    if dtype.is_fixed:
        need_real(as_tensor(x).dtype)
    if not isinstance(x, TensorType):
        require_fit(use, [x], dtype)
        use.operands = (dtype,)
    return TensorType(dtype, as_tensor(x).shape)


declare(
    Primitive(
        "cast",
        1,
        defaults={"dtype": REQUIRED},
        traits=Trait.ELEMENTWISE | Trait.CONVERSION,
        infer=_cast,
        impl=lambda dtype: partial(numerics.converted, dtype.numpy),
        cost=copies,
        derivative=pointwise(_same, passes_on=True),
        linear=FIRST,
    )
)


def _bitcast(use: Use, x: Type) -> Type:
    source, dtype = need_dtype(as_tensor(x).dtype), need_dtype(_dtype_attribute(use))
    if source.bits != dtype.bits or (dtype is bool_ and source is not bool_):
        raise Mismatch(f"cannot read the {source.bits} bits of {source} as {dtype}")
    return TensorType(dtype, as_tensor(x).shape)


declare(
    Primitive(
        "bitcast",
        1,
        defaults={"dtype": REQUIRED},
        traits=Trait.ELEMENTWISE | Trait.CONVERSION | Trait.VIEW,
        infer=_bitcast,
        impl=lambda dtype: lambda x: x.view(dtype.numpy),
        cost=copies,
        derivative=pointwise(
            lambda ctx, d: d if ctx.x.type.dtype == ctx.y.type.dtype else None, widens=False
        ),
    )
)


def _multiply_high(use: Use, *types: Type) -> Type:
    shape = use.broadcast([as_tensor(type, port).shape for port, type in enumerate(types)])
    if need_dtype(common_dtype(types)) is not u64:
        raise Mismatch(f"needs u64, but gets {common_dtype(types)}")
    require_fit(use, types, u64)
    use.operands = (u64, u64)
    return TensorType(u64, shape)


declare(
    Primitive(
        "multiply_high",
        2,
        traits=Trait.ELEMENTWISE | Trait.FLAT,
        infer=_multiply_high,
        impl=lambda: numerics.multiply_high,
        cost=per_element,
        decompose=numerics.multiply_high,
    )
)
