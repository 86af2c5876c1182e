"""Fourier transforms and linear algebra."""

from collections.abc import Sequence
from functools import partial

from cospan.frontend.dispatch import forward
from cospan.frontend.wire import Wire, emit
from cospan.interop.pytorch.table import rule
from cospan.library.basics import broadcast, conjugated, reshape, shape_of
from cospan.library.scipy import triangle
from cospan.types.tensors import TensorType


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
def _solve(a: Wire, out: TensorType, B: Wire) -> Wire:
    """torch also takes a batch of vectors, where NumPy would see one matrix."""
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
