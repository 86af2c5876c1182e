"""The primitives that LAPACK computes. Each works on the last two axes, and has the others as its batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from cospan.ir.op import Primitive, declare
from cospan.ir.rules import Axes, Derivative, Label, Labels, Shape, Work
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, Use, as_tensor, need_axes, need_dtype
from cospan.ops.linalg import derivatives, unrolled
from cospan.ops.numerics import Array
from cospan.ops.rules import Types, elements
from cospan.types.claims import decide_equal
from cospan.types.dims import minimum
from cospan.types.tensors import TensorType, Type, c64, c128, f32, f64

KINDS: list[str] = []


class LinAlgMismatch(Mismatch, np.linalg.LinAlgError):
    """A shape that NumPy refuses with that error."""


def matrices(operand: Type, port: int = 0) -> TensorType:
    a = as_tensor(operand, port)
    need_axes(a.shape, 2)
    if len(a.shape) < 2:
        raise LinAlgMismatch(f"needs at least 2 axes, but gets {len(a.shape)}", port)
    if need_dtype(a.dtype) not in (f32, f64, c64, c128):
        raise Mismatch(f"needs f32, f64, c64 or c128, but gets {a.dtype}", port)
    return a


def square(use: Use, operand: Type) -> TensorType:
    a = matrices(operand)
    *batch, rows, columns = a.shape
    if decide_equal(rows, columns) is False:
        raise LinAlgMismatch(f"needs a square matrix, but gets {rows} rows and {columns} columns")
    size = use.equal(columns, rows, "a square matrix, with a last axis")
    if "small" in use.attrs:  # A back end asks a node alone whether to decompose it.
        use.attrs["small"] = unrolled.fits(size)
    return a.with_shape((*batch, size, size))


def _same_batch(use: Use, batch: Shape, other: Shape) -> None:
    if len(batch) != len(other):
        raise Mismatch(f"needs {len(batch)} batch axes, but gets {len(other)}", 1)
    for size, theirs in zip(batch, other):
        if size is not theirs:
            use.equal(theirs, size, "a batch axis", 1)


def _solve(use: Use, first: Type, second: Type) -> Type:
    a, b = square(use, first), matrices(second, 1)
    _same_batch(use, a.shape[:-1], b.shape[:-1])
    use.operands = (dtype := a.dtype.promote_with(b.dtype), dtype)
    return b.with_dtype(dtype)


def _det(use: Use, operand: Type) -> TensorType:
    a = square(use, operand)
    return a.with_shape(a.shape[:-2])


def _slogdet(use: Use, operand: Type) -> tuple[Type, ...]:
    sign = _det(use, operand)
    return sign, sign.with_dtype(sign.dtype.part)


def _eigen(is_hermitian: bool, use: Use, operand: Type) -> tuple[Type, ...] | Type:
    a = square(use, operand)
    a = a if is_hermitian else a.with_dtype(c64.promote_with(a.dtype))
    values = TensorType(a.dtype.part if is_hermitian else a.dtype, a.shape[:-1])
    return (values, a) if use["vectors"] else values


def _complex_eig(vectors: bool, a: Array) -> Any:
    """NumPy's results are real when their values happen to be."""
    dtype = np.result_type(a, np.complex64)
    return tuple(x.astype(dtype) for x in np.linalg.eig(a)) if vectors else np.linalg.eigvals(a).astype(dtype)


def _svd(use: Use, operand: Type) -> tuple[Type, ...] | Type:
    a = matrices(operand)
    *batch, rows, columns = a.shape
    rank = minimum(rows, columns)
    values, (left, right) = (
        TensorType(a.dtype.part, (*batch, rank)),
        a.shape[-2:] if use["full"] else [rank] * 2,
    )
    u, vh = a.with_shape((*batch, rows, left)), a.with_shape((*batch, right, columns))
    return (u, values, vh) if use["vectors"] else values


def _qr(use: Use, operand: Type) -> tuple[Type, ...]:
    a = matrices(operand)
    *batch, rows, columns = a.shape
    inner = rows if use["full"] else minimum(rows, columns)
    return a.with_shape((*batch, rows, inner)), a.with_shape((*batch, inner, columns))


def _pinv(use: Use, operand: Type, cutoff: Type) -> Type:
    a = matrices(operand)
    _same_batch(use, a.shape[:-2], as_tensor(cutoff, 1).shape)
    use.operands = a.dtype, a.dtype.part
    return a.with_shape((*a.shape[:-2], a.shape[-1], a.shape[-2]))


def _from_svd(a: Any, cutoff: Any) -> Any:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    is_kept = s > cutoff[..., None] * np.max(s, axis=-1, keepdims=True, initial=0)
    return derivatives.adjoint(vh) @ (np.where(is_kept, 1 / s, 0)[..., None] * derivatives.adjoint(u))


def _batch_axes(op: Label, operands: Sequence[Shape], result: Shape) -> list[Labels]:
    batch = len(operands[0]) - 2
    return [[axis if axis < batch else None for axis in range(len(shape))] for shape in operands]


def _cubic(factor: int, op: Label, operands: Types, results: Types) -> Work:
    """The leading term, roughly."""
    return Work(factor * sum(map(elements, operands), start=0) * minimum(*operands[0].shape[-2:]))


def _routine(
    name: str,
    infer: Callable[..., Any],
    impl: Callable[..., Any],
    derivative: Derivative,
    *,
    inputs: int = 1,
    outputs: int | Callable[[Mapping[str, Any]], int] = 1,
    flops: int = 1,
    linear: Sequence[slice] = (),
    decompose: Callable[..., Any] | None = None,
    **defaults: bool,
) -> None:
    KINDS.append(f"linalg_{name}")
    declare(
        Primitive(
            KINDS[-1],
            inputs,
            outputs,
            defaults,
            Trait.MAY_RAISE | Trait.MACHINE_DEPENDENT,
            infer=infer,
            impl=impl,
            axes=Axes(_batch_axes, lambda op, size: {}),
            cost=partial(_cubic, flops),
            derivative=derivative,
            linear=linear,
            decompose=decompose,
        )
    )


_routine(
    "solve",
    _solve,
    lambda small: np.linalg.solve,
    derivatives.SOLVE,
    inputs=2,
    linear=[slice(1, 2)],
    decompose=unrolled.solve,
    small=False,
)
_routine(
    "cholesky",
    square,
    lambda small: np.linalg.cholesky,
    derivatives.CHOLESKY,
    decompose=unrolled.cholesky,
    small=False,
)
_routine("det", _det, lambda small: np.linalg.det, derivatives.DET, decompose=unrolled.det, small=False)
_routine(
    "slogdet",
    _slogdet,
    lambda small: np.linalg.slogdet,
    derivatives.SLOGDET,
    outputs=2,
    decompose=unrolled.slogdet,
    small=False,
)
_routine(
    "eigh",
    partial(_eigen, True),
    lambda vectors: np.linalg.eigh if vectors else np.linalg.eigvalsh,
    derivatives.EIGH,
    outputs=lambda attrs: 2 if attrs["vectors"] else 1,
    flops=9,
    vectors=True,
)
_routine(
    "eig",
    partial(_eigen, False),
    lambda vectors: partial(_complex_eig, vectors),
    derivatives.EIG,
    outputs=lambda attrs: 2 if attrs["vectors"] else 1,
    flops=25,
    vectors=True,
)
_routine(
    "svd",
    _svd,
    lambda vectors, full: partial(np.linalg.svd, full_matrices=full, compute_uv=vectors),
    derivatives.SVD,
    outputs=lambda attrs: 3 if attrs["vectors"] else 1,
    flops=20,
    vectors=True,
    full=False,
)
_routine(
    "qr",
    _qr,
    lambda full: partial(np.linalg.qr, mode="complete" if full else "reduced"),
    derivatives.QR,
    outputs=2,
    flops=4,
    full=False,
)
_routine("pinv", _pinv, lambda: np.linalg.pinv, derivatives.PINV, inputs=2, flops=22, decompose=_from_svd)
