"""Products of SciPy's sparse matrices and wires, as a gather and a scatter."""

import sys
from typing import TYPE_CHECKING, cast

import numpy as np

from cospan.frontend import dispatch
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.support.errors import CheckError

if TYPE_CHECKING:
    from scipy.sparse import sparray  # type: ignore[import-untyped]


def is_sparse(value: object) -> bool:
    """SciPy is never asked about a wire, which would wait for its type to answer."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and not isinstance(value, Wire) and bool(sparse.issparse(value))


def sparse_product(name: str, left: object, right: object) -> Wire | None:
    """The result of this operator, if it is such a product. Of the older classes, `*` is one too."""
    matrix, x = (left, right) if type(right) is Wire else (right, left)
    if name not in ("matmul", "mul") or type(x) is not Wire or not is_sparse(matrix) or not x.ndim:
        return None
    if name == "mul" and not sys.modules["scipy.sparse"].isspmatrix(matrix):
        return None
    entries = cast("sparray", matrix).tocoo()
    if entries.ndim != 2 or x.ndim > 2:
        raise CheckError("a sparse matrix multiplies a vector or a matrix")
    return _times(entries, x) if matrix is left else _times(entries.T, x.T).T


def _times(entries: "sparray", x: Wire) -> Wire:
    rows, columns = entries.shape
    for left, right in (columns, x.shape[0]), (x.shape[0], columns):
        cause = f"multiplies a sparse matrix along an axis of {columns} by one of another length"
        emit_many("require", claim="at_most", left=left, right=right, cause=cause)
    terms = lift(entries.data.reshape(-1, *[1] * (x.ndim - 1))) * x[entries.col.astype(np.int64)]
    zeros = dispatch.call("zeros", (rows, *x.shape[1:]), terms.dtype)
    return emit("scatter", zeros, entries.row.astype(np.int64), terms)
