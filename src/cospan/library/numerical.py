"""Covariance, finite differences, quadrature and polynomials."""

from typing import Any

from cospan.frontend import control
from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit, lift
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import (
    Axes,
    as_tuple,
    back_axis,
    by_parts,
    cast,
    concatenate,
    conjugated,
    count,
    exact_axes,
    greatest,
    insist,
    is_complex,
    least,
    mean_dtype,
    moved,
    positions,
    power,
    ranked,
    reshape,
    result_dtype,
    rounded_once,
    shape_of,
    sliced,
    sqrt,
    tensor,
    total,
)
from cospan.library.indexing import diagonal
from cospan.library.joining import MAX_PARTS, diff
from cospan.library.reductions import average_of
from cospan.library.shapes import atleast
from cospan.library.signatures import box, defined, offered
from cospan.library.slices import python_slice
from cospan.support.errors import TraceError
from cospan.types.dims import same
from cospan.types.tensors import c128, f64


def _covariances(tables: list[Wire], rowvar: bool, ddof: int) -> Wire:
    for port, table in enumerate(tables):
        if len(ranked(table)) > 2:
            raise Mismatch(f"needs a vector or a matrix, but gets {table.type}", port)
    turned = [x if rowvar or len(ranked(x)) < 2 else moved(x, [0], [1]) for x in tables]
    dtype = c128 if any(map(is_complex, tables)) else f64
    rows = concatenate([atleast(cast(x, dtype), ndim=2) for x in turned], 0)
    centred = rows - average_of(rows, 1, keepdims=True)
    return centred @ moved(conjugated(centred), [0], [1]) / cast(greatest(ranked(rows)[1] - ddof, 0), f64)


def _scalar_if_single(matrix: Wire) -> Wire:
    """One variable gives a scalar, so a number of variables that is a dim must be above 1."""
    variables = ranked(matrix)[0]
    if not isinstance(variables, int):
        insist(2, variables, "")
    return reshape(matrix, ()) if same(variables, 1) else matrix


@defined("m y?; rowvar bias ddof fweights aweights dtype")
def cov(
    x: Wire, y: Wire | None = None, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Wire:
    lost = int(not bias) if ddof is None else count("ddof", ddof, None)
    return _scalar_if_single(_covariances([x] if y is None else [x, y], rowvar, lost))


@defined("x y?; rowvar dtype")
def corrcoef(x: Wire, y: Wire | None = None, *, rowvar: bool = True) -> Wire:
    matrix = _covariances([x] if y is None else [x, y], rowvar, 1)
    spread = sqrt(cast(diagonal(matrix), f64))
    scaled = matrix / reshape(spread, (*ranked(spread), 1)) / spread

    def clipped(part: Wire) -> Wire:
        return least(greatest(part, -1), 1)

    return _scalar_if_single(by_parts(clipped, scaled) if is_complex(scaled) else clipped(scaled))


@definition
def central_difference(x: Wire, spacing: Wire, *, axis: int) -> Wire:
    """One-sided at both ends."""
    exact_axes(spacing, 0, "one number as its spacing", 1)
    axis, dtype = back_axis(x, axis), mean_dtype(x)
    x, length = cast(x, dtype), shape_of(x)[axis]
    insist(2, length, f"needs at least 2 entries along an axis, but gets {length}")

    def slope(start: Any, size: Any, gap: int) -> Wire:
        return cast(
            (sliced(x, axis, start + gap, size) - sliced(x, axis, start, size)) / (gap * spacing), dtype
        )

    return concatenate([slope(0, 1, 1), slope(0, length - 2, 2), slope(length - 2, 1, 1)], axis)


@offered("*f; axis edge_order")
def gradient(x: Any, *spacings: Any, axis: Axes = None) -> Any:
    axes = range(lift(x).ndim) if axis is None else as_tuple(axis)
    if len(spacings) not in (0, 1, len(axes)):
        raise TraceError(f"gradient is given {len(spacings)} spacings for {len(axes)} axes")
    steps = (spacings or (1.0,)) * len(axes)
    slopes = tuple(box("central_difference", x, step, axis=each) for each, step in zip(axes, steps))
    return slopes[0] if len(slopes) == 1 else slopes


@defined("y x?; dx axis")
def trapezoid(y: Wire, x: Wire | None = None, *, dx: float = 1.0, axis: int = -1) -> Wire:
    axis = back_axis(y, axis)

    def formula(y: Wire, x: Wire | None = None) -> Wire:
        heights = python_slice(y, axis, 1, None, 1) + python_slice(y, axis, None, -1, 1)
        widths: Any = dx
        if x is not None and len(ranked(x)) == 1:
            widths = diff(x)
            widths = reshape(widths, (*ranked(widths), *[1] * (-axis - 1)))
        elif x is not None:
            widths = diff(x, axis=axis)
        return total(widths * heights / 2.0, axis)

    return rounded_once(formula, y, *([] if x is None else [x]))


@defined("p x")
def polyval(coefficients: Wire, x: Wire) -> Wire:
    (terms,) = exact_axes(coefficients, 1, "a vector of coefficients")
    x = tensor(x)
    value = emit("zeros_like", x)
    if not isinstance(terms, int) or terms > MAX_PARTS:
        first = cast(value, result_dtype(x, coefficients))
        last: Wire = control.scan(lambda value, term: (value * x + term, None), first, coefficients)[0]
        return last
    for term in range(terms):
        value = value * x + reshape(sliced(coefficients, 0, term, 1), ())
    return value


@defined("x; N increasing")
def vander(x: Wire, *, N: Any = None, increasing: bool = False) -> Wire:
    (length,) = exact_axes(x, 1, "a vector")
    columns = length if N is None else N
    return power(
        reshape(x, (length, 1)), positions(columns) if increasing else columns - 1 - positions(columns)
    )
