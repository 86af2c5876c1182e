"""The discrete Fourier transforms along the last axis, with no scaling."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cospan.ir.op import REQUIRED, Primitive, declare
from cospan.ir.rules import Label, Value, Work
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, Use, as_tensor, axis_of, need_dtype
from cospan.ops.rules import (
    ALONG_ROWS,
    FIRST,
    Context,
    Tangents,
    Types,
    conjugate,
    elements,
    equal,
    transposed,
)
from cospan.types.claims import Condition
from cospan.types.dims import bounds
from cospan.types.tensors import DType, TensorType, Type, c64, c128, f32, f64

KINDS = ("dft", "real_dft", "inverse_real_dft")


def _signal(use: Use, operand: Type, dtypes: tuple[DType, DType]) -> TensorType:
    x = as_tensor(operand)
    if need_dtype(x.dtype) not in dtypes:
        raise Mismatch(f"needs {dtypes[0]} or {dtypes[1]}, but gets {x.dtype}")
    use.require(Condition.at_most(1, x.shape[axis_of(x.shape, -1)]), "needs at least one point")
    return x


def _half_spectrum(use: Use, operand: Type) -> Type:
    x = _signal(use, operand, (f32, f64))
    return TensorType(c64.promote_with(x.dtype), (*x.shape[:-1], x.shape[-1] // 2 + 1))


def _from_half_spectrum(use: Use, operand: Type) -> Type:
    x, size = _signal(use, operand, (c64, c128)), use.size("size", use["size"], 1)
    use.equal(x.shape[-1], size // 2 + 1, "a last axis")
    return TensorType(x.dtype.part, (*x.shape[:-1], size))


def _pull_real(ctx: Context, d: Value) -> Tangents:
    *batch, size = ctx.x.type.shape
    rest = ctx.zeros(d.type.with_shape((*batch, size - d.type.shape[-1])))
    return [ctx.emit("dft", ctx.emit("concatenate", d, rest, axis=-1))]


def _pull_inverse_real(ctx: Context, d: Value) -> Tangents:
    """Each frequency stands for its negative as well, unless it is its own."""
    frequency, once = ctx.emit("arange", size=ctx.x.type.shape[-1]), conjugate(ctx.emit("real_dft", d))
    return [
        ctx.where(equal(frequency, 0) | ctx.emit("equal", 2 * frequency, ctx.op["size"]), once, once + once)
    ]


def _butterflies(op: Label, operands: Types, results: Types) -> Work:
    """5 n log n, where a length with no bound has 32 bits."""
    longest = bounds(results[0].shape[-1])[1]
    return Work(5 * elements(results[0]) * (32 if longest is None else max(longest - 1, 0).bit_length()))


def _transform(
    name: str,
    infer: Callable[[Use, Type], Type],
    impl: Callable[..., Any],
    pull: Callable[[Context, Value], Tangents],
    **defaults: object,
) -> None:
    declare(
        Primitive(
            name,
            1,
            defaults=defaults,
            traits=Trait.MACHINE_DEPENDENT,
            infer=infer,
            impl=impl,
            axes=ALONG_ROWS,
            cost=_butterflies,
            derivative=transposed(pull),
            linear=FIRST,
        )
    )


_transform(
    "dft",
    lambda use, x: _signal(use, x, (c64, c128)),
    lambda inverse: partial(np.fft.ifft, norm="forward") if inverse else np.fft.fft,
    lambda ctx, d: [ctx.emit("dft", d, **ctx.op.attrs)],  # Its matrix is symmetric.
    inverse=False,
)
_transform("real_dft", _half_spectrum, lambda: np.fft.rfft, _pull_real)
_transform(
    "inverse_real_dft",
    _from_half_spectrum,
    lambda size: partial(np.fft.irfft, n=size, norm="forward"),
    _pull_inverse_real,
    size=REQUIRED,
)
