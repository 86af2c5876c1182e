"""The elementwise primitives, with NumPy's broadcasting and promotion."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cospan.ir.op import REQUIRED
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank, Use, as_tensor, need_dtype, primitive
from cospan.ops import numerics
from cospan.ops.numbers import compared, is_number, on_numbers, require_float
from cospan.types.claims import Condition
from cospan.types.dtypes import (
    DType,
    DtypeVar,
    as_dtype,
    bool_,
    f16,
    f64,
    i8,
    i64,
    integer_limits,
    promote,
    u64,
)
from cospan.types.tensors import NatType, ScalarType, TensorType, Type, WeakType

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
FLOATING = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "rint", "arctan2")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift")
ARITHMETIC = (
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "maximum", "minimum",
    "negative", "absolute", "sign", "floor", "ceil", "trunc",
)  # fmt: skip
ELEMENTWISE = (*ARITHMETIC, *FLOATING, *BITWISE, *COMPARISONS)

_NOT_ON_BOOL = ("subtract", "negative", "sign")
_BOOL_AS_I8 = ("floor_divide", "remainder", "power", "left_shift", "right_shift")


def common_dtype(types: Sequence[Type]) -> Any:
    """NumPy's result type, in which Python numbers are weak."""
    if any(type(each) is TensorType and each.dtype.kind in "iufx" for each in types):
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
    return dtype if dtype.is_real else f16.promote_with(dtype)


def require_fit(use: Use, types: Sequence[Type], dtype: DType) -> None:
    """NumPy refuses a Python int that its dtype cannot hold."""
    if dtype.is_float:
        require_float(use, types)
    for port, type in enumerate(types):
        if isinstance(type, NatType) and dtype.is_integer:
            low, high = integer_limits(dtype)
            cause = f"cannot hold {type.size} in {dtype}"
            if isinstance(type.size, int) or dtype.bits < 64:
                use.require(Condition.at_most(type.size, high), cause, port)
            if isinstance(type.size, int) or dtype is not i64:
                use.require(Condition.at_most(low, type.size), cause, port)


def _loop_dtype(kind: str, types: Sequence[Type]) -> Any:
    """The dtype in which NumPy computes."""
    dtype = common_dtype(types)
    if kind in FLOATING:
        floats = [t.with_dtype(_floating(t.dtype)) if isinstance(t, TensorType) else t for t in types]
        weak_only = not any(isinstance(t, TensorType) for t in types)
        return (
            _floating(dtype)
            if weak_only or any(t is f for t, f in zip(types, floats))
            else common_dtype(floats)
        )
    if kind == "divide":
        return f64 if dtype.is_integral else _floating(dtype)
    if kind in BITWISE and not need_dtype(dtype).is_integral:
        raise Mismatch(f"needs integers or bools, but gets {dtype}")
    if dtype is bool_ and kind in _NOT_ON_BOOL:
        raise Mismatch("is not defined on bools: use ^ or ~, or cast them")
    return i8 if dtype is bool_ and kind in _BOOL_AS_I8 else dtype


def _elementwise(kind: str, use: Use, *types: Type) -> Type:
    are_numbers = all(map(is_number, types))
    if are_numbers and (number := on_numbers(kind, use, types)) is not None:
        return number
    shape = use.broadcast([as_tensor(type, port).shape for port, type in enumerate(types)])
    dtype = _loop_dtype(kind, types)
    if kind in COMPARISONS:
        use.operands = _compared(types, dtype)
        return compared(kind, types) if are_numbers else TensorType(bool_, shape)
    require_fit(use, types, dtype)
    use.operands = (dtype,) * len(types)
    return TensorType(dtype, shape)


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


# In bf16 itself the sign of -0.0 would be -0.0, where every float of NumPy's gives 0.0.
_OWN_MEANINGS: dict[str, Callable[..., Any]] = {"erf": numerics.erf, "sign": numerics.widened(np.sign)}


_TRAITS = {
    Trait.COMPARISON: COMPARISONS,
    Trait.FLOATING: FLOATING,
    Trait.BITWISE: BITWISE,
    # Not maximum and minimum, whose choice between 0.0 and -0.0 depends on the order.
    Trait.COMMUTATIVE: ("add", "multiply", "equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor"),
    Trait.MAY_RAISE: ("power",),
    Trait.MACHINE_DEPENDENT: {*FLOATING, "power"} - {"sqrt", "rint"},
    Trait.FLAT: (*COMPARISONS, *BITWISE, "sign", "floor", "ceil", "trunc", "rint", "floor_divide"),
}


def _declare(kind: str) -> None:
    function = _OWN_MEANINGS.get(kind) or getattr(np, kind)
    traits = Trait.ELEMENTWISE | Trait.UFUNC | sum(trait for trait, kinds in _TRAITS.items() if kind in kinds)
    primitive(kind, getattr(function, "nin", 1), lambda: function, traits=traits)(partial(_elementwise, kind))


for _kind in ELEMENTWISE:
    _declare(_kind)


@primitive("where", 3, lambda: np.where, traits=Trait.ELEMENTWISE)
def _where(use: Use, *types: Type) -> Type:
    shape = use.broadcast([as_tensor(type, port).shape for port, type in enumerate(types)])
    dtype = common_dtype(types[1:])
    use.operands = (bool_, dtype, dtype)
    return TensorType(dtype, shape)


def _dtype_attribute(use: Use) -> Any:
    if not isinstance(use["dtype"], DtypeVar):
        use.attrs["dtype"] = as_dtype(use["dtype"])
    return use["dtype"]


@primitive(
    "cast",
    1,
    lambda dtype: lambda x: x.astype(dtype.numpy),
    dtype=REQUIRED,
    traits=Trait.ELEMENTWISE | Trait.CONVERSION,
)
def _cast(use: Use, x: Type) -> Type:
    dtype = _dtype_attribute(use)
    if not isinstance(x, TensorType):
        require_fit(use, [x], dtype)
        use.operands = (dtype,)
    return TensorType(dtype, as_tensor(x).shape)


@primitive(
    "bitcast",
    1,
    lambda dtype: lambda x: x.view(dtype.numpy),
    dtype=REQUIRED,
    traits=Trait.ELEMENTWISE | Trait.CONVERSION | Trait.VIEW,
)
def _bitcast(use: Use, x: Type) -> Type:
    source, dtype = need_dtype(as_tensor(x).dtype), need_dtype(_dtype_attribute(use))
    if source.bits != dtype.bits or (dtype is bool_ and source is not bool_):
        raise Mismatch(f"cannot read the {source.bits} bits of {source} as {dtype}")
    return TensorType(dtype, as_tensor(x).shape)


@primitive("multiply_high", 2, lambda: numerics.multiply_high, traits=Trait.ELEMENTWISE | Trait.FLAT)
def _multiply_high(use: Use, *types: Type) -> Type:
    shape = use.broadcast([as_tensor(type, port).shape for port, type in enumerate(types)])
    if need_dtype(common_dtype(types)) is not u64:
        raise Mismatch(f"needs u64, but gets {common_dtype(types)}")
    require_fit(use, types, u64)
    use.operands = (u64, u64)
    return TensorType(u64, shape)
