"""The primitives that make a complex number and take it apart.

Derivatives follow JAX's convention: a cotangent goes back by the transpose, which conjugates nothing.
"""

from typing import Any

import numpy as np

from cospan.ir.op import Primitive, declare
from cospan.ir.rules import Derivative, Value
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, Use, as_tensor, need_dtype, need_real
from cospan.ops.elementwise import common_dtype
from cospan.ops.numbers import is_number
from cospan.ops.numerics import Array
from cospan.ops.rules import FIRST, TOGETHER, Context, Tangents, copies, pointwise
from cospan.types.tensors import ScalarType, TensorType, Type, WeakType, c64, c128


def _make(use: Use, *parts: Type) -> Type:
    """Two Python numbers make a Python complex, which is weak as they are."""
    tensors = [as_tensor(part, port) for port, part in enumerate(parts)]
    for port, tensor in enumerate(tensors):
        need_real(tensor.dtype, port)
    dtype = c64.promote_with(need_dtype(common_dtype([*parts, ScalarType()])))
    use.operands = (dtype.part, dtype.part)
    shape = use.broadcast([tensor.shape for tensor in tensors])
    return WeakType(c128) if all(map(is_number, parts)) else TensorType(dtype, shape)


def joined(real: Array, imag: Array) -> Array:
    """`real + 1j * imag` would make NaN of an infinity, and lose the sign of a zero."""
    result: Any = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real, np.complex64))
    result.real, result.imag = real, imag
    return np.asarray(result)


def _pull_parts(ctx: Context, d: Value) -> Tangents:
    return [ctx.emit("real_part", d), -ctx.emit("imag_part", d)]


def _push_parts(ctx: Context, tangents: Tangents) -> Value:
    return ctx.emit("complex", *(0.0 if d is None else d for d in tangents))


declare(
    Primitive(
        "complex",
        2,
        traits=Trait.ELEMENTWISE,
        infer=_make,
        impl=lambda: joined,
        cost=copies,
        derivative=Derivative(_pull_parts, _push_parts),
        linear=TOGETHER,
    )
)


def _part(use: Use, operand: Type) -> Type:
    z = as_tensor(operand)
    if not need_dtype(z.dtype).is_complex:
        raise Mismatch(f"needs complex numbers, but gets {z.dtype}")
    return ScalarType() if is_number(operand) else z.with_dtype(z.dtype.part)


_IMAGINARY = Derivative(
    lambda ctx, d: [ctx.emit("complex", 0.0, -d)], lambda ctx, tangents: ctx.emit("imag_part", *tangents)
)


def _declare_part(name: str, function: Any, derivative: Derivative) -> None:
    traits = Trait.ELEMENTWISE | Trait.VIEW
    declare(
        Primitive(
            name,
            1,
            traits=traits,
            infer=_part,
            impl=lambda: function,
            cost=copies,
            derivative=derivative,
            linear=FIRST,
        )
    )


_declare_part("real_part", np.real, pointwise(lambda ctx, d: d, passes_on=True))  # As a cast's.
_declare_part("imag_part", np.imag, _IMAGINARY)
