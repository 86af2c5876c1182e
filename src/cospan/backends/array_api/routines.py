"""Factorisations and Fourier transforms, by the library's own `linalg` and `fft`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cospan.backends.array_api.context import RuleContext
from cospan.backends.array_api.library import Array
from cospan.support.errors import located

Routine = Callable[..., Sequence[Array]]


def _mirrored(xp: Any, a: Array) -> Array:
    """The Hermitian matrix of the lower triangle, since libraries differ in what they read."""
    return xp.tril(a) + xp.conj(xp.tril(a, k=-1).mT)


def _raising(message: str, routine: Routine) -> Routine:
    """Some libraries raise an error of their own, and others give numbers that are not finite."""

    def run(ctx: RuleContext, *args: Array) -> Sequence[Array]:
        xp = ctx.xp
        try:
            results = routine(ctx, *args)
        except (np.linalg.LinAlgError, getattr(xp.linalg, "LinAlgError", np.linalg.LinAlgError)):
            raise np.linalg.LinAlgError(located(message, ctx.node.origin)) from None
        is_fine = xp.all(xp.isfinite(results[0]))
        for x in args:
            is_fine = is_fine | ~xp.all(xp.isfinite(x))
        ctx.require(is_fine, np.linalg.LinAlgError, message)
        return results

    return run


def _eigh(ctx: RuleContext, a: Array) -> Sequence[Array]:
    linalg, a = ctx.xp.linalg, _mirrored(ctx.xp, a)
    return linalg.eigh(a) if ctx["vectors"] else [linalg.eigvalsh(a)]


def _eig(ctx: RuleContext, a: Array) -> Sequence[Array]:
    results = ctx.xp.linalg.eig(a) if ctx["vectors"] else [ctx.xp.linalg.eigvals(a)]
    return [ctx.library.cast(x, ctx.dtype) for x in results]


def _svd(ctx: RuleContext, a: Array) -> Sequence[Array]:
    linalg = ctx.xp.linalg
    return list(linalg.svd(a, full_matrices=ctx["full"])) if ctx["vectors"] else [linalg.svdvals(a)]


def _transform(compute: Callable[..., Array]) -> Routine:
    def run(ctx: RuleContext, x: Array) -> Sequence[Array]:
        is_empty = any(size == 0 for size in x.shape)  # torch refuses a batch of no rows.
        return [ctx.library.full(ctx.shape, 0, ctx.dtype) if is_empty else compute(ctx, ctx.xp.fft, x)]

    return run


ROUTINES: dict[str, Routine] = {
    "linalg_solve": _raising("Singular matrix", lambda ctx, a, b: [ctx.xp.linalg.solve(a, b)]),
    "linalg_cholesky": _raising(
        "Matrix is not positive definite", lambda ctx, a: [ctx.xp.linalg.cholesky(_mirrored(ctx.xp, a))]
    ),
    "linalg_det": lambda ctx, a: [ctx.xp.linalg.det(a)],
    "linalg_slogdet": lambda ctx, a: ctx.xp.linalg.slogdet(a),
    "linalg_eigh": _raising("Eigenvalues did not converge", _eigh),
    "linalg_eig": _raising("Eigenvalues did not converge", _eig),
    "linalg_svd": _raising("SVD did not converge", _svd),
    "linalg_qr": lambda ctx, a: ctx.xp.linalg.qr(a, mode="complete" if ctx["full"] else "reduced"),
    "linalg_pinv": _raising("SVD did not converge", lambda ctx, a, rtol: [ctx.xp.linalg.pinv(a, rtol=rtol)]),
    "dft": _transform(lambda ctx, fft, x: fft.ifft(x, norm="forward") if ctx["inverse"] else fft.fft(x)),
    "real_dft": _transform(lambda ctx, fft, x: fft.rfft(x)),
    "inverse_real_dft": _transform(lambda ctx, fft, x: fft.irfft(x, n=ctx.shape[-1], norm="forward")),
}
