"""The derivatives of the factorisations (Giles, 2008; Townsend, 2016; Golub and Pereyra, 1973).

Most give only their forward rule, whose transpose is the reverse one. A vector that is defined only up to a
phase, or a basis up to a rotation, is moved as little as possible.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cospan.ir.rules import Derivative, RuleContext
from cospan.ops.rules import conjugate, summed
from cospan.types.claims import decide_at_most
from cospan.types.dims import minimum, same

Matrix = Any
Context = RuleContext[Matrix]
Tangents = Sequence[Matrix]


def adjoint(a: Matrix) -> Matrix:
    return conjugate(a.mT)


def _on_diagonal(ctx: Context, a: Matrix) -> Matrix:
    places = ctx.emit("arange", size=a.type.shape[-1])
    return places[:, None] == places


def _diagonal(ctx: Context, a: Matrix) -> Matrix:
    return np.sum(np.where(_on_diagonal(ctx, a), a, 0), axis=-1)


def _hermitian(ctx: Context, a: Matrix) -> Matrix:
    """The matrix that a lower triangle stands for. LAPACK reads no more."""
    below = np.tril(a, -1)
    return np.where(_on_diagonal(ctx, a), np.real(a), below + adjoint(below))


def _over_gaps(ctx: Context, a: Matrix, values: Matrix) -> Matrix:
    """`a[i, j] / (values[j] - values[i])`, with zeros on the diagonal."""
    is_own = _on_diagonal(ctx, a)
    gaps = np.where(is_own, 1, values[..., None, :] - values[..., None])
    return ctx.over(np.where(is_own, 0, a), gaps)


def _pull_solve(ctx: Context, d: Matrix) -> Tangents:
    by_right = np.linalg.solve(ctx.x.mT, d)
    return [-(by_right @ ctx.y.mT) if ctx.wanted[0] else None, by_right]


def _push_solve(ctx: Context, tangents: Tangents) -> Matrix:
    da, db = tangents
    moved: Matrix = summed([db, None if da is None else -(da @ ctx.y)])
    return np.linalg.solve(ctx.x, moved)


def _push_cholesky(ctx: Context, tangents: Tangents) -> Matrix:
    whitened = np.linalg.solve(ctx.y, adjoint(np.linalg.solve(ctx.y, _hermitian(ctx, *tangents))))
    return ctx.y @ np.where(_on_diagonal(ctx, ctx.y), whitened / 2, np.tril(whitened))


def _push_det(ctx: Context, tangents: Tangents) -> Matrix:
    return np.sum(ctx.times(tangents[0], ctx.emit("cofactors", ctx.x, ctx.y)), axis=(-2, -1))


def _push_slogdet(ctx: Context, tangents: Tangents) -> Tangents:
    is_singular = (ctx.y == 0)[..., None, None]
    inverse = np.linalg.inv(np.where(is_singular, _on_diagonal(ctx, ctx.x), ctx.x))
    growth = np.sum(ctx.times(tangents[0], np.where(is_singular, math.nan, inverse.mT)), axis=(-2, -1))
    return [1j * growth.imag * ctx.y if ctx.y.type.dtype.is_complex else None, growth.real]


def _push_eigh(ctx: Context, tangents: Tangents) -> Matrix:
    values, vectors = ctx.results if ctx.op["vectors"] else np.linalg.eigh(ctx.x)
    mixed = adjoint(vectors) @ _hermitian(ctx, *tangents) @ vectors
    shifts = _diagonal(ctx, mixed).real
    return [shifts, vectors @ _over_gaps(ctx, mixed, values)] if ctx.op["vectors"] else shifts


def _push_eig(ctx: Context, tangents: Tangents) -> Matrix:
    values, vectors = ctx.results if ctx.op["vectors"] else np.linalg.eig(ctx.x)
    mixed = np.linalg.solve(vectors, tangents[0] @ vectors)
    if not ctx.op["vectors"]:
        return _diagonal(ctx, mixed)
    moves = vectors @ _over_gaps(ctx, mixed, values)
    along = np.sum(np.conjugate(vectors) * moves, -2, keepdims=True)  # Each keeps a length of 1.
    return [_diagonal(ctx, mixed), moves - vectors * along]


def _leading(ctx: Context, a: Matrix, count: Any) -> Matrix:
    return ctx.sliced(a, -1, 0, count)


def _completed(ctx: Context, basis: Matrix, moves: Matrix) -> Matrix:
    """The moves of a whole orthonormal basis, from those of its first columns."""
    count, width = moves.type.shape[-1], basis.type.shape[-1]
    if same(count, width):
        return moves
    rest = ctx.sliced(basis, -1, count, width - count)
    return np.concatenate([moves, -_leading(ctx, basis, count) @ (adjoint(moves) @ rest)], axis=-1)


def _out_of_span(ctx: Context, basis: Matrix, image: Matrix, values: Matrix) -> Matrix:
    """How singular vectors leave the space that they span, which they cannot if it is the whole space."""
    length, count = basis.type.shape[-2:]
    if decide_at_most(length, count):
        return None
    outside = np.where(ctx.emit("less", count, length), image - basis @ (adjoint(basis) @ image), 0)
    return ctx.over(outside, values[..., None, :])


def _push_svd(ctx: Context, tangents: Tangents) -> Matrix:
    (da,) = tangents
    factors: Any = ctx.results if ctx.op["vectors"] else np.linalg.svd(ctx.x, full_matrices=False)
    all_u, s, all_vh = factors
    u, v = (_leading(ctx, basis, s.type.shape[-1]) for basis in (all_u, adjoint(all_vh)))
    mixed = adjoint(u) @ da @ v
    ds = _diagonal(ctx, mixed).real
    if not ctx.op["vectors"]:
        return ds
    left, right = (
        _over_gaps(ctx, scaled + adjoint(scaled), s * s)
        for scaled in (mixed * s[..., None, :], mixed * s[..., None])
    )
    if da.type.dtype.is_complex:
        left = left + 1j * ctx.over(np.where(_on_diagonal(ctx, mixed), mixed.imag, 0), s[..., None, :])
    du = summed([u @ left, _out_of_span(ctx, u, da @ v, s)])
    dv = summed([v @ right, _out_of_span(ctx, v, adjoint(da) @ u, s)])
    return [_completed(ctx, all_u, du), ds, adjoint(_completed(ctx, adjoint(all_vh), dv))]


def _push_qr(ctx: Context, tangents: Tangents) -> Tangents:
    (da,), (all_q, all_r) = tangents, ctx.results
    rank = minimum(*da.type.shape[-2:])
    q, r = _leading(ctx, all_q, rank), ctx.sliced(all_r, -2, 0, rank)
    scaled = np.linalg.solve(_leading(ctx, r, rank).mT, _leading(ctx, da, rank).mT).mT
    mixed = adjoint(q) @ scaled
    below = np.tril(mixed, -1)
    turn = np.where(_on_diagonal(ctx, mixed), mixed - mixed.real, below - adjoint(below))
    dq = _completed(ctx, all_q, q @ (turn - mixed) + scaled)
    return [dq, np.triu(adjoint(dq) @ ctx.x + adjoint(all_q) @ da)]


def _push_pinv(ctx: Context, tangents: Tangents) -> Matrix:
    """It holds while the rank stays the same, even where singular values are equal."""
    a, p, da = ctx.x, ctx.y, tangents[0]
    if da is None:
        return None
    left, right = p @ adjoint(p) @ adjoint(da), adjoint(p @ da) @ p  # Nothing is square in the rows of `a`.
    return -(p @ da @ p) + (left - left @ a @ p) + (right - p @ a @ right)


SOLVE = Derivative(_pull_solve, _push_solve)
CHOLESKY, DET, SLOGDET, EIGH, EIG, SVD, QR, PINV = (
    Derivative(None, push)
    for push in (
        _push_cholesky,
        _push_det,
        _push_slogdet,
        _push_eigh,
        _push_eig,
        _push_svd,
        _push_qr,
        _push_pinv,
    )
)
