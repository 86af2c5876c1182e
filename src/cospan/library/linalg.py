"""`np.linalg`: solvers and factorisations, and the least squares that are made of them."""

import math
from typing import Any, NamedTuple

from cospan.frontend import control
from cospan.frontend.definitions import claiming, definition
from cospan.frontend.promotion import MIXED_PORTS
from cospan.frontend.wire import Wire, emit, emit_many
from cospan.ir.type_rules import Mismatch, as_tensor, need_dtype
from cospan.library.basics import (
    agree,
    broadcast,
    broadcast_shape,
    cast,
    choice,
    column,
    conjugated,
    dtype_of,
    equals,
    exact_axes,
    greatest,
    is_integer,
    moved,
    peak,
    positions,
    ranked,
    reshape,
    shape_of,
    sized,
    sliced,
    sqrt,
    squared_size,
    total,
    where,
)
from cospan.library.numerical import vander
from cospan.library.pointwise import isfinite, isnan
from cospan.library.reductions import all_, any_, norm
from cospan.library.signatures import box, defined, offered
from cospan.ops.linalg import LinAlgMismatch, matrices, square
from cospan.support.errors import TraceError
from cospan.types.claims import decide_equal
from cospan.types.dims import Size, maximum, minimum
from cospan.types.tensors import c128, f64, float_limits, i32, promote


class EigResult(NamedTuple):
    eigenvalues: Wire
    eigenvectors: Wire


class QRResult(NamedTuple):
    Q: Wire
    R: Wire


class SlogdetResult(NamedTuple):
    sign: Wire
    logabsdet: Wire


class SVDResult(NamedTuple):
    U: Wire
    S: Wire
    Vh: Wire


def _inexact(*wires: Wire) -> list[Wire]:
    """The operands in one dtype. Integers count as f64."""
    dtype = promote(*(f64 if is_integer(x) else need_dtype(dtype_of(x)) for x in wires))
    return [cast(x, dtype) for x in wires]


def _matrices(a: Wire) -> Wire:
    (a,) = _inexact(a)
    matrices(a.type)
    return a


def _squares(a: Wire) -> Wire:
    a = _matrices(a)
    with claiming() as use:
        square(use, a.type)
    return a


def _adjoint(a: Wire) -> Wire:
    return conjugated(moved(a, [-1], [-2]))


def _identity(like: Wire) -> Wire:
    size = shape_of(like)[-1]
    return broadcast(cast(equals(column(size), positions(size)), dtype_of(like)), shape_of(like))


def _unit(x: Wire) -> float:
    return float(float_limits(dtype_of(x).part).eps)


@offered("x fits; message")
def linalg_guard(x: Any, fits: Any, *, message: str) -> Wire:
    """`x`, in a program that raises NumPy's error unless the flag holds."""
    return emit("guard", x, fits, message=message, error="LinAlgError")


@defined("a|x1 b|x2", "linalg.solve")
def solve(a: Wire, b: Wire) -> Wire:
    a, b = _inexact(_squares(a), b)
    if len(ranked(b)) == 1:
        solved = solve(a, reshape(b, (*ranked(b), 1)))
        return reshape(solved, ranked(solved)[:-1])
    agree(matrices(b.type, 1).shape[-2], ranked(a)[-1], "as many rows as the matrix,", 1)
    batch = broadcast_shape(ranked(a)[:-2], ranked(b)[:-2])
    return emit("linalg_solve", *(broadcast(x, (*batch, *ranked(x)[-2:])) for x in (a, b)))


@defined("a|x", "linalg.inv")
def inv(a: Wire) -> Wire:
    a = _squares(a)
    return emit("linalg_solve", a, _identity(a))


@defined("a|x; upper", "linalg.cholesky")
def cholesky(a: Wire, *, upper: bool = False) -> Wire:
    a = _squares(a)
    return _adjoint(emit("linalg_cholesky", _adjoint(a))) if upper else emit("linalg_cholesky", a)


@defined("a|x", "linalg.det")
def det(a: Wire) -> Wire:
    return emit("linalg_det", _squares(a))


@definition
def cofactors(a: Wire, determinant: Wire) -> Wire:
    """The slopes of the determinant. A singular matrix has no inverse to give them, but its SVD does."""

    def spread(x: Wire) -> Wire:
        return reshape(x, (*ranked(x), 1, 1))

    def from_svd() -> Wire:
        u, s, vh = svd(a)
        size = ranked(s)[-1]
        others = emit("prod", where(equals(column(size), positions(size)), 1, s[..., None]), axis=-2)
        return spread(det(u) * det(vh)) * conjugated(u * others[..., None, :] @ vh)

    result: Wire = control.cond(
        any_(equals(determinant, 0)), from_svd, lambda: spread(determinant) * moved(inv(a), [-1], [-2])
    )
    return result


@definition(name="slogdet", outputs=2)
def _slogdet(a: Wire) -> Any:
    return emit_many("linalg_slogdet", _squares(a))


@offered("a|x", name="linalg.slogdet")
def slogdet(a: Any) -> SlogdetResult:
    return SlogdetResult(*_slogdet(a))


def _by_lower_triangle(a: Wire, side: str) -> Wire:
    choice("UPLO", side, ("L", "U", "l", "u"))
    return _squares(a) if side in "Ll" else _adjoint(_squares(a))


@definition(name="eigh", outputs=2)
def _eigh(a: Wire, *, UPLO: str = "L") -> Any:
    return emit_many("linalg_eigh", _by_lower_triangle(a, UPLO))


@offered("a|x; UPLO", name="linalg.eigh")
def eigh(a: Any, *, UPLO: str = "L") -> EigResult:
    return EigResult(*_eigh(a, UPLO=UPLO))


@defined("a|x; UPLO", "linalg.eigvalsh")
def eigvalsh(a: Wire, *, UPLO: str = "L") -> Wire:
    return emit("linalg_eigh", _by_lower_triangle(a, UPLO), vectors=False)


def _finite(a: Wire) -> Wire:
    return linalg_guard(_squares(a), all_(isfinite(a)), message="Array must not contain infs or NaNs")


@definition(name="eig", outputs=2)
def _eig(a: Wire) -> Any:
    return emit_many("linalg_eig", _finite(a))


@offered("a|x", name="linalg.eig")
def eig(a: Any) -> EigResult:
    return EigResult(*_eig(a))


@defined("a|x", "linalg.eigvals")
def eigvals(a: Wire) -> Wire:
    return emit("linalg_eig", _finite(a), vectors=False)


@definition(name="qr", outputs=2)
def _qr(a: Wire, *, mode: str = "reduced") -> Any:
    choice("mode", mode, ("reduced", "complete", "r"))
    return emit_many("linalg_qr", _matrices(a), full=mode == "complete")


@offered("a|x; mode", name="linalg.qr")
def qr(a: Any, *, mode: str = "reduced") -> QRResult | Wire:
    factors = QRResult(*_qr(a, mode=mode))
    return factors.R if mode == "r" else factors


@definition
def hermitian_from_lower(a: Wire) -> Wire:
    size = shape_of(a := _squares(a))[-1]
    return where(column(size) >= positions(size), a, _adjoint(a))


@defined("x", "linalg.svdvals")
def svdvals(a: Wire) -> Wire:
    return emit("linalg_svd", _matrices(a), vectors=False)


@definition(name="svd", outputs=3)
def _svd(a: Wire, *, full_matrices: bool = True) -> Any:
    return emit_many("linalg_svd", _matrices(a), full=full_matrices)


@offered("a|x; full_matrices compute_uv hermitian", name="linalg.svd")
def svd(a: Any, *, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    a = hermitian_from_lower(a) if hermitian else a
    return SVDResult(*_svd(a, full_matrices=bool(full_matrices))) if compute_uv else svdvals(a)


def _usual_cutoff(a: Wire) -> Wire:
    return cast(maximum(*shape_of(a)[-2:]), dtype_of(a).part) * _unit(a)


@definition(name="pinv")
def _pinv(a: Wire, cutoff: Wire | None = None) -> Wire:
    a = _matrices(a)
    cutoff = _usual_cutoff(a) if cutoff is None else cast(cutoff, dtype_of(a).part)
    return emit("linalg_pinv", a, broadcast(cutoff, ranked(a)[:-2]))


@offered("a|x; rcond hermitian rtol", name="linalg.pinv")
def pinv(a: Any, *, rcond: Any = None, hermitian: bool = False, rtol: Any = 1e-15) -> Wire:
    cutoff = rtol if rcond is None else rcond
    return _pinv(hermitian_from_lower(a) if hermitian else a, *([] if cutoff is None else [cutoff]))


@definition(name="matrix_rank")
def _matrix_rank(a: Wire, cutoff: Wire | None = None, *, relative: bool = True) -> Wire:
    if len(ranked(a)) < 2:
        return total(any_(a), None)
    s = svdvals(a := _matrices(a))
    cutoff = _usual_cutoff(a) if cutoff is None else cutoff
    cutoff = reshape(cutoff, (*as_tensor(cutoff.type).shape, 1))
    return total(s > (cutoff * peak(s, -1, keepdims=True) if relative else cutoff), -1)


@offered("A|x; tol hermitian rtol", name="linalg.matrix_rank")
def matrix_rank(a: Any, *, tol: Any = None, hermitian: bool = False, rtol: Any = None) -> Wire:
    if tol is not None and rtol is not None:
        raise TraceError("matrix_rank takes tol or rtol, not both")
    cutoffs = [each for each in (tol, rtol) if each is not None]
    return _matrix_rank(hermitian_from_lower(a) if hermitian else a, *cutoffs, relative=tol is None)


@definition(name="condition_number")
def _condition_number(a: Wire, *, p: float | str | None = None) -> Wire:
    if p in (None, 2, -2):
        s = svdvals(a)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
        return where(isnan(ratio), math.inf, ratio)
    is_singular = equals(slogdet(a := _squares(a)).sign, 0)
    inverse = inv(where(is_singular[..., None, None], _identity(a), a))
    return where(is_singular, math.inf, norm(a, p, (-2, -1)) * norm(inverse, p, (-2, -1)))


@offered("x; p", name="linalg.cond")
def _cond(a: Any, *, p: float | str | None = None) -> Wire:
    return box("condition_number", a, p=p)


@definition(name="lstsq", outputs=4)
def _lstsq(a: Wire, b: Wire, cutoff: Wire | None = None) -> tuple[Wire, ...]:
    """In doubles, as in NumPy. There are residuals if there are more equations than unknowns."""
    a, b = _inexact(a, b)
    if len(ranked(a)) != 2 or len(ranked(b)) not in (1, 2):
        raise LinAlgMismatch(f"needs a matrix, and a vector or a matrix, but gets {a.type} and {b.type}")
    (rows, unknowns), dtype = ranked(a), dtype_of(a)
    if decide_equal(ranked(b)[0], rows) is False:
        raise LinAlgMismatch(f"needs as many rows as the matrix, {rows}, but gets {ranked(b)[0]}", 1)
    agree(ranked(b)[0], rows, "as many rows as the matrix,", 1)
    cutoff = cast(_usual_cutoff(a) if cutoff is None else cutoff, f64)
    a, b = (cast(x, c128 if dtype.is_complex else f64) for x in (a, b))
    cutoff = where(cutoff < 0, _unit(a) / 2, cutoff)
    x, s = _pinv(a, cutoff) @ b, svdvals(a)
    residuals = reshape(total(squared_size(b - a @ x), 0), ranked(b)[1:] or (1,))
    count: Size = ranked(residuals)[0] * minimum(maximum(rows - unknowns, 0), 1)
    rank = cast(total(s > cutoff * peak(s, -1), -1), i32)
    return cast(x, dtype), cast(sliced(residuals, 0, 0, count), dtype.part), rank, cast(s, dtype.part)


@offered("a b rcond?", name="linalg.lstsq")
def lstsq(*operands: Any) -> tuple[Wire, ...]:
    return _lstsq(*operands)


@definition(name="polyfit")
def _polyfit(x: Wire, y: Wire, weights: Wire | None = None, *, deg: Size, rcond: float | None = None) -> Wire:
    (points,), (x,) = exact_axes(x, 1, "a vector of points"), _inexact(x)
    if len(ranked(y)) not in (1, 2):
        raise Mismatch(f"needs a vector or a matrix of values, but gets {y.type}", 1)
    agree(ranked(y)[0], points, "as many values as points,", 1)
    powers, ones = vander(x, sized("deg", deg) + 1), (1,) * (len(ranked(y)) - 1)
    if weights is not None:
        agree(exact_axes(weights, 1, "a vector of weights", 2)[0], points, "as many weights as points,", 2)
        powers, y = powers * reshape(weights, (points, 1)), y * reshape(weights, (points, *ones))
    scale = sqrt(total(powers * powers, 0))
    cutoff: Any = greatest(points, 1) * _unit(x) if rcond is None else rcond
    return _lstsq(powers / scale, y, cutoff)[0] / reshape(scale, (deg + 1, *ones))


@offered("x y; deg rcond full w cov")
def polyfit(
    x: Any,
    y: Any,
    *,
    deg: Any,
    rcond: float | None = None,
    full: bool = False,
    w: Any = None,
    cov: Any = False,
) -> Wire:
    if full or cov:
        raise TraceError(
            "polyfit does not support full= or cov=: call np.linalg.lstsq on np.vander(x, deg + 1)"
        )
    return box("polyfit", x, y, *([] if w is None else [w]), deg=deg, rcond=rcond)


MIXED_PORTS.update(solve=slice(2), lstsq=slice(2), polyfit=slice(None))
