"""Elimination and Cholesky's method written out for small matrices, with a wire for each entry.

They then fuse with what is around them, and run across a batch in vector lanes.
"""

import functools
import operator
from typing import Any

import numpy as np

from cospan.ir.type_rules import Mismatch
from cospan.ops.rules import conjugate
from cospan.types.dims import Size

Entry = Any

LARGEST = 4


def fits(size: Size) -> bool:
    return isinstance(size, int) and 1 <= size <= LARGEST


def _entries(a: Any, small: bool) -> list[list[Entry]]:
    if not small:
        cause = f"solves or factorises {a.type}, but this target has no LAPACK"
        raise Mismatch(f"{cause}: it takes only fixed sizes from 1 to {LARGEST}", None)
    size = a.type.shape[-1]
    return [[a[..., i, j] for j in range(size)] for i in range(size)]


def _checked(result: Any, is_fine: Any, message: str) -> Any:
    return result.__array_namespace__().linalg_guard(result, np.all(is_fine), message=message)


def _eliminate(rows: list[list[Entry]]) -> list[Entry]:
    """Gaussian elimination with partial pivoting, in place. It gives a flag for each possible swap."""
    swaps = []
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            swaps.append(flag := abs(rows[i][k]) > abs(rows[k][k]))
            for j in range(k, len(rows[k])):
                upper, lower = rows[k][j], rows[i][j]
                rows[k][j], rows[i][j] = np.where(flag, lower, upper), np.where(flag, upper, lower)
        pivot = np.where(rows[k][k] == 0, 1, rows[k][k])
        for row in rows[k + 1 :]:
            factor = row[k] / pivot
            row[k + 1 :] = [x - factor * y for x, y in zip(row[k + 1 :], rows[k][k + 1 :])]
    return swaps


def _stacked(rows: list[list[Entry]]) -> Any:
    return np.stack([np.stack(row, -1) for row in rows], -2)


def solve(a: Any, b: Any, small: bool) -> Any:
    """Each row of `b` is one more entry of a row of `a`, which has an axis of 1 to broadcast against it."""
    rows = [[*(x[..., None] for x in row), b[..., i, :]] for i, row in enumerate(_entries(a, small))]
    _eliminate(rows)
    solved: list[Entry] = []
    for i, row in reversed(list(enumerate(rows))):
        known = (x * y for x, y in zip(row[i + 1 : -1], solved))
        solved.insert(0, functools.reduce(operator.sub, known, row[-1]) / row[i])
    is_fine = functools.reduce(operator.and_, (row[i] != 0 for i, row in enumerate(rows)))
    return _checked(np.stack(solved, -2), is_fine, "Singular matrix")


def _pivots(a: Any, small: bool) -> list[Entry]:
    """Numbers whose product is the determinant."""
    rows = _entries(a, small)
    is_odd = functools.reduce(operator.xor, _eliminate(rows), False)
    return [np.where(is_odd, -rows[0][0], rows[0][0]), *(row[i] for i, row in enumerate(rows) if i)]


def det(a: Any, small: bool) -> Any:
    return functools.reduce(operator.mul, _pivots(a, small)) + 0  # NumPy's zero has no sign.


def slogdet(a: Any, small: bool) -> tuple[Any, Any]:
    pivots = _pivots(a, small)
    sign = functools.reduce(operator.mul, map(np.sign, pivots))
    return sign + 0, functools.reduce(operator.add, (np.log(abs(x)) for x in pivots))


def cholesky(a: Any, small: bool) -> Any:
    rows, failures = _entries(a, small), []
    for i, row in enumerate(rows):
        for j in range(i + 1):
            known = (x * conjugate(y) for x, y in zip(row[:j], rows[j]))
            rest = functools.reduce(operator.sub, known, row[j])
            row[j] = rest / rows[j][j] if j < i else np.sqrt(rest.real)
        failures.append(rest.real <= 0)
        row[i + 1 :] = [np.zeros_like(row[0])] * (len(row) - i - 1)
    factor = _stacked(rows).astype(a.dtype)
    return _checked(factor, ~functools.reduce(operator.or_, failures), "Matrix is not positive definite")
