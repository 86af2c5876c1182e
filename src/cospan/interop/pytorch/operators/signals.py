"""Fourier transforms and linear algebra."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from cospan.frontend.control import cond, scan
from cospan.frontend.dispatch import forward
from cospan.frontend.wire import Wire, emit
from cospan.interop.pytorch.table import rule
from cospan.library.basics import (
    broadcast,
    cast,
    conjugated,
    greatest,
    moved,
    positions,
    reshape,
    shape_of,
    where,
)
from cospan.library.indexing import take_along_axis
from cospan.library.linalg import hermitian_from_lower
from cospan.library.scipy import triangle
from cospan.types.tensors import TensorType, c128, f64


def _transform(name: str, x: Wire, dim: Sequence[int], normalization: int, **options: object) -> Wire:
    """torch's `normalization` divides by nothing, by the root of the length, or by the length."""
    norms = ("forward", "ortho", "backward") if name.startswith("i") else ("backward", "ortho", "forward")
    result: Wire = forward(f"fft.{name}", x, axes=dim, norm=norms[normalization], **options)
    return result


@rule("_fft_c2c")
def _complex(x: Wire, dim: Sequence[int], normalization: int, forward: bool) -> Wire:
    return _transform("fftn" if forward else "ifftn", x, dim, normalization)


@rule("_fft_r2c")
def _from_real(x: Wire, dim: Sequence[int], normalization: int, onesided: bool) -> Wire:
    return _transform("rfftn" if onesided else "fftn", x, dim, normalization)


@rule("_fft_c2r")
def _to_real(x: Wire, out: TensorType, dim: Sequence[int], normalization: int, **_: object) -> Wire:
    return _transform("irfftn", x, dim, normalization, s=tuple(out.shape[axis] for axis in dim))


@rule("linalg_solve")
def _solve(a: Wire, out: TensorType, B: Wire, left: bool) -> Wire:
    """torch also takes a batch of vectors, where NumPy would see one matrix."""
    if not left:
        return reshape(forward("linalg.solve", a.mT, B.mT).mT, out.shape)
    is_vectors = len(out.shape) < len(shape_of(a))
    return reshape(forward("linalg.solve", a, B[..., None] if is_vectors else B), out.shape)


for _name, _aliases in {"inv": "inverse", "det": "det", "cholesky": "", "svdvals": ""}.items():
    rule(f"linalg_{_name} {_aliases}")(partial(lambda name, a: forward(f"linalg.{name}", a), _name))


def _with_info(name: str) -> None:
    """Where `info` would not be 0, ours raises."""

    def computed(a: Wire, check_errors: bool) -> tuple[Wire, Wire]:
        return forward(f"linalg.{name}", a), broadcast(0, shape_of(a)[:-2])

    rule(f"linalg_{name}_ex")(computed)


_with_info("cholesky")
_with_info("inv")


@rule("linalg_solve_triangular")
def _solve_triangular(a: Wire, B: Wire, upper: bool, left: bool, unitriangular: bool) -> Wire:
    a = triangle(a, not upper, unitriangular)
    result: Wire = forward("linalg.solve", a, B) if left else forward("linalg.solve", a.mT, B.mT).mT
    return result


@rule("cholesky_solve")
def _cholesky_solve(b: Wire, input2: Wire, upper: bool) -> Wire:
    lower = conjugated(input2.mT) if upper else input2
    return _solve_triangular(
        conjugated(lower.mT), _solve_triangular(lower, b, False, True, False), True, True, False
    )


@rule("cholesky_inverse")
def _cholesky_inverse(a: Wire, upper: bool) -> Wire:
    return _cholesky_solve(forward("eye", shape_of(a)[-1], dtype=a.dtype), a, upper)


@rule("linalg_slogdet slogdet")
def _slogdet(a: Wire) -> tuple[Wire, ...]:
    return tuple(forward("linalg.slogdet", a))


@rule("logdet")
def _logdet(a: Wire) -> Wire:
    sign, magnitude = _slogdet(a)
    return magnitude + emit("log", sign)


@rule("_linalg_eigh")
def _eigh(a: Wire, UPLO: str, compute_v: bool) -> tuple[Wire, ...]:
    if compute_v:
        return tuple(forward("linalg.eigh", a, UPLO=UPLO))
    return forward("linalg.eigvalsh", a, UPLO=UPLO), broadcast(0, (0,))


@rule("_linalg_svd")
def _svd(a: Wire, full_matrices: bool, compute_uv: bool) -> tuple[Wire, ...]:
    if compute_uv:
        return tuple(forward("linalg.svd", a, full_matrices=full_matrices))
    return broadcast(0, (0,)), forward("linalg.svdvals", a), broadcast(0, (0,))


@rule("linalg_qr")
def _qr(a: Wire, mode: str) -> tuple[Wire, ...]:
    factors = forward("linalg.qr", a, mode=mode)
    return (broadcast(0, (0,)), factors) if mode == "r" else tuple(factors)


@rule("linalg_pinv.atol_rtol_tensor")
def _pinv(a: Wire, atol: Wire | None, rtol: Wire | None, hermitian: bool) -> Wire:
    """An absolute tolerance above 0 takes the place of the default relative one."""
    if atol is not None:
        largest = forward("linalg.svdvals", hermitian_from_lower(a) if hermitian else a)[..., 0]
        usual = greatest(*a.shape[-2:]) * float(np.finfo(a.dtype).eps)
        rtol = emit("fmax", where(atol > 0, 0.0, usual) if rtol is None else rtol, atol / largest)
    result: Wire = forward("linalg.pinv", a, hermitian=hermitian, rtol=rtol)
    return result


@rule("linalg_matrix_exp")
def _matrix_exp(a: Wire) -> Wire:
    """Taylor's series of `a / 2**k`, squared `k` times. Beyond `2**64` it is NaN."""
    a = cast(a, c128 if a.dtype.kind == "c" else f64)
    norm = emit("stop_gradient", abs(a).sum((-2, -1), keepdims=True))
    halvings = emit("ceil", emit("log2", emit("maximum", norm, 1.0)))
    y = eye = forward("eye", shape_of(a)[-1])
    for k in range(18, 0, -1):
        y = eye + a / (k * 2**halvings) @ y

    def step(y: Wire, k: Wire) -> tuple[Wire, None]:
        return cond((k < halvings).any(), lambda y: where(k < halvings, y @ y, y), lambda y: y, y), None

    return where(halvings > 64, math.nan, scan(step, y, positions(64))[0])


def _swapped(rows: Wire, k: Wire, other: Wire) -> Wire:
    at, other = positions(shape_of(rows)[-2]), other[..., None]
    return take_along_axis(rows, where(at == k, other, where(at == other, k, at))[..., None], axis=-2)


def _lu(a: Wire) -> tuple[Wire, Wire]:
    """LAPACK's factors and pivots, which torch keeps for its backward pass. Unused, they cost nothing."""
    at = positions(shape_of(a)[-1])

    def step(a: Wire, k: Wire) -> tuple[Wire, Wire]:
        a = _swapped(a, k, pivot := where(at < k, -1, abs(a[..., k])).argmax(-1))
        lead = a[..., k, k][..., None]
        factors = where(at > k, a[..., k] / where(lead == 0, 1, lead), 0)[..., None]
        rest = a - factors * where(at > k, a[..., k, :], 0)[..., None, :]
        return where((at == k) & (at > k)[:, None], factors, rest), pivot + 1

    factors, pivots = scan(step, a, at)
    return factors, moved(pivots, (0,), (-1,))


@rule("linalg_lu_solve")
def _lu_solve(lu: Wire, out: TensorType, pivots: Wire, B: Wire, left: bool, adjoint: bool) -> Wire:
    swaps = positions(shape_of(lu)[-1]), moved(pivots, (-1,), (0,)) - 1
    product = triangle(lu, True, True) @ triangle(lu, False)
    a = scan(lambda a, swap: (_swapped(a, *swap), None), product, swaps, reverse=True)[0]
    return _solve(conjugated(a.mT) if adjoint else a, out, B, left)


@cache
def _transposes(name: str) -> bool:
    """Whether this version of torch factors the transpose of a matrix in C order, to spare a copy."""
    with _disable_current_modes():
        a, solves = torch.tensor([[2.0, 1.0], [0.0, 2.0]], dtype=torch.float32, device="cpu"), "solve" in name
        return bool(getattr(torch.ops.aten, name)(*[a] * (1 + solves))[-2 - solves][0, 1] == 0)


def _kept(name: str, a: Wire, given: Mapping[str, torch.Tensor]) -> tuple[Wire, Wire]:
    is_transposed = given["A"].is_contiguous() and a.dtype.kind != "c" and _transposes(name)
    return _lu(a.mT if is_transposed else a)


@rule("_linalg_solve_ex")
def _solve_ex(
    a: Wire, out: list[TensorType], given: Mapping[str, torch.Tensor], B: Wire, left: bool, check_errors: bool
) -> tuple[Wire, ...]:
    return _solve(a, out[0], B, left), *_kept("_linalg_solve_ex", a, given), broadcast(0, out[3].shape)


rule("_linalg_det")(lambda a, given: (forward("linalg.det", a), *_kept("_linalg_det", a, given)))
rule("_linalg_slogdet")(lambda a, given: (*_slogdet(a), *_kept("_linalg_slogdet", a, given)))
