"""Ragged values: rows of different lengths, packed end to end."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from types import NotImplementedType
from typing import Any, NoReturn, TypeAlias, overload

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cospan.support.errors import CheckError
from cospan.types.dims import Dim, RaggedDim, Size
from cospan.types.patterns import is_ragged_type
from cospan.types.ragged_shapes import strides
from cospan.types.tensors import Type, as_type, map_sizes

Lengths: TypeAlias = NDArray[np.int64]
RowShape: TypeAlias = tuple[int | Lengths, ...]
"""For each axis of a row, its size, or its length in every row."""


class Ragged(NDArrayOperatorsMixin):
    """A batch of rows with different lengths, and no padding: row `r` is `values[offsets[r]:offsets[r + 1]]`.

    Diagrams take and return these where a type has a ragged dim. Operators and NumPy's elementwise
    functions work on them directly. When a row's ragged axes are not just its first, as in `[b, h, j0, j0]`,
    `values` has those axes merged into its first one, and the fixed axes after it: `[sum(j0**2), h]`.

    >>> x = Ragged.from_rows([[1, 2], [], [3]])
    >>> x.values, x.offsets
    (array([1, 2, 3]), array([0, 2, 2, 3]))
    >>> (10 * x).to_padded(fill=-1).tolist()
    [[10, 20], [-1, -1], [30, -1]]
    """

    __slots__ = ("_offsets", "_row_shape", "_values")
    _values: NDArray[Any]
    _offsets: Lengths
    _row_shape: RowShape

    def __init__(self, values: ArrayLike, offsets: ArrayLike) -> None:
        values, offsets = _numbers(values, "the values"), _integers(offsets, "offsets")
        if len(offsets) == 0 or offsets[0] != 0:
            raise CheckError(f"offsets must start at 0, but are {_brief(offsets)}")
        if (offsets[1:] < offsets[:-1]).any():
            raise CheckError(f"offsets must not decrease, but are {_brief(offsets)}")
        if offsets[-1] != len(values):
            raise CheckError(
                f"offsets must end at the number of values, {len(values)}, but end at {offsets[-1]}"
            )
        self._fill(values, (np.diff(offsets), *values.shape[1:]))

    def _fill(self, values: NDArray[Any], row_shape: RowShape) -> None:
        self._values, self._row_shape = values, row_shape
        ragged = [size for size in row_shape if not isinstance(size, int)]
        self._offsets = offsets_of(np.asarray(math.prod(ragged)))
        for array in (self._offsets, *ragged):
            array.flags.writeable = False

    @staticmethod
    def from_rows(
        rows: Iterable[ArrayLike], dtype: DTypeLike | None = None, axes: Sequence[int] = (0,)
    ) -> Ragged:
        """Packs the rows, which may differ in length along `axes` only."""
        if not isinstance(rows, Iterable):
            raise CheckError(f"expected a list of rows, not {rows!r:.60}")
        given = list(rows)
        arrays = [_numbers(row, f"row {index}", dtype) for index, row in enumerate(given)]
        # A plain [] says nothing of the dtype or of the other axes.
        telling = [array for row, array in zip(given, arrays) if array.size or isinstance(row, np.ndarray)]
        model = telling[0].shape if telling else (0,) * (max(axes, default=0) + 1)
        if not axes or len(set(axes)) < len(axes) or not all(0 <= axis < len(model) for axis in axes):
            raise CheckError(
                f"the ragged axes {tuple(axes)} must be distinct axes of rows of rank {len(model)}"
            )
        empty = tuple(0 if axis in axes else size for axis, size in enumerate(model))
        fixed = [axis for axis in range(len(model)) if axis not in axes]
        for index, array in enumerate(arrays):
            if array.shape == (0,) and not isinstance(given[index], np.ndarray):
                arrays[index] = array.reshape(empty)
            elif array.ndim != len(model) or any(array.shape[axis] != model[axis] for axis in fixed):
                raise CheckError(
                    f"row {index} has shape {array.shape} and another has {model}, "
                    f"but rows may differ along axes={tuple(axes)} only"
                )
        common = np.result_type(*{array.dtype for array in telling}) if telling else np.dtype(dtype)
        shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), len(model))
        row_shape = tuple(shapes[:, axis].copy() if axis in axes else size for axis, size in enumerate(model))
        order, rest = _packing_order(row_shape), [model[axis] for axis in fixed]
        flat = [
            array.transpose(order).reshape(math.prod(array.shape[a] for a in axes), *rest) for array in arrays
        ]
        return packed(
            np.concatenate([np.empty((0, *rest), common), *flat], dtype=common, casting="unsafe"), row_shape
        )

    @staticmethod
    def from_lengths(values: ArrayLike, lengths: ArrayLike) -> Ragged:
        """Rows of the given lengths, one after another in `values`, which is not copied."""
        values, lengths = _numbers(values, "the values"), _integers(lengths, "lengths")
        if (lengths < 0).any() or (lengths > len(values)).any() or lengths.sum() != len(values):
            raise CheckError(
                f"lengths must not be negative and must add up to the number of values, {len(values)}, "
                f"but are {_brief(lengths)}"
            )
        return packed(values, (lengths, *values.shape[1:]))

    @staticmethod
    def from_padded(padded: ArrayLike, lengths: ArrayLike) -> Ragged:
        """The first `lengths[r]` items of each row of a padded array."""
        padded, lengths = _numbers(padded, "the padded array"), _integers(lengths, "lengths")
        if padded.ndim < 2 or len(padded) != len(lengths):
            raise CheckError(
                f"a padded array for {len(lengths)} rows is [{len(lengths)}, width, ...], not {padded.shape}"
            )
        if (lengths < 0).any() or (lengths > padded.shape[1]).any():
            raise CheckError(
                f"lengths must be from 0 to the padded width, {padded.shape[1]}, but are {_brief(lengths)}"
            )
        return packed(padded[np.arange(padded.shape[1]) < lengths[:, None]], (lengths, *padded.shape[2:]))

    @property
    def values(self) -> NDArray[Any]:
        return self._values

    @property
    def offsets(self) -> Lengths:
        return self._offsets

    @property
    def lengths(self) -> Lengths:
        """Each row's length along its first ragged axis."""
        return next(size for size in self._row_shape if not isinstance(size, int))

    @property
    def row_shape(self) -> RowShape:
        """For each axis of a row: an int, or an array with its length in every row."""
        return self._row_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    @property
    def ndim(self) -> int:
        return 1 + len(self._row_shape)

    @property
    def shape(self) -> tuple[Size, ...]:
        """Such as `(b, j, d)`. Equal lengths give the same ragged dim, wherever they came from."""
        return len(self), *(size if isinstance(size, int) else dim_of(size) for size in self._row_shape)

    @property
    def strides(self) -> tuple[Size, ...]:
        """The strides of the packed layout, in elements: `(d*j, d, 1)`."""
        return strides(self.shape, [0, *(axis + 1 for axis in _packing_order(self._row_shape))])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, row: int) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, row: slice | list[int] | NDArray[Any]) -> Ragged: ...

    def __getitem__(self, row: Any) -> NDArray[Any] | Ragged:
        """One row, as a view of the values. A slice, a list of row numbers or a mask gives a new batch."""
        if not isinstance(row, int | np.integer):
            return self._chosen(row)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is out of bounds for {len(self)} rows")
        row %= len(self)
        order = _packing_order(self._row_shape)
        shape = [size if isinstance(size, int) else size[row] for size in (self._row_shape[a] for a in order)]
        part = self._values[self._offsets[row] : self._offsets[row + 1]]
        return part.reshape(shape).transpose([order.index(axis) for axis in range(len(order))])

    def _chosen(self, key: Any) -> Ragged:
        rows = np.arange(len(self))[key] if isinstance(key, slice | list | range | np.ndarray) else None
        if rows is None or rows.ndim != 1:
            raise CheckError("a Ragged is indexed by its rows alone; index inside cs.trace for anything else")
        counts = np.diff(self._offsets)[rows]
        shifts = np.repeat(self._offsets[rows] - offsets_of(counts)[:-1], counts)
        row_shape = tuple(size if isinstance(size, int) else size[rows] for size in self._row_shape)
        return packed(self._values[shifts + np.arange(len(shifts))], row_shape)

    def rows(self) -> list[NDArray[Any]]:
        return [self[row] for row in range(len(self))]

    def to_padded(self, fill: Any = 0) -> NDArray[Any]:
        """A dense array as wide as the longest row, with `fill` after each row's end."""
        widths = [size if isinstance(size, int) else int(size.max(initial=0)) for size in self._row_shape]
        if self.dtype.kind in "biu" and not _holds(self.dtype, fill):
            raise CheckError(f"rows of {self.dtype} cannot be padded with {fill!r:.60}; use .astype first")
        padded = np.full((len(self), *widths), fill, self.dtype)
        order = _packing_order(self._row_shape)
        inside = np.ones(len(self), bool)
        for axis in order:
            if not isinstance(lengths := self._row_shape[axis], int):
                inside = inside[..., None] & (
                    np.arange(widths[axis]) < lengths.reshape(-1, *[1] * inside.ndim)
                )
        padded.transpose(0, *(axis + 1 for axis in order))[inside] = self._values
        return padded

    def astype(self, dtype: DTypeLike) -> Ragged:
        return packed(self._values.astype(dtype), self._row_shape)

    def __repr__(self) -> str:
        axes = [str(size) if isinstance(size, int) else _brief(size) for size in self._row_shape]
        return f"Ragged({self.dtype}, {len(self)} rows of shape ({', '.join(axes)}))"

    def __reduce__(self) -> tuple[Any, ...]:
        return packed, (self._values, self._row_shape)

    def __bool__(self) -> NoReturn:
        raise CheckError("the truth of a Ragged is ambiguous; use x.values.all(), x.values.any() or len(x)")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise CheckError(
            "a Ragged is not an array; use .values, .rows() or .to_padded(), or pass it to a diagram, "
            "which needs a cs.RaggedDim in its types if it is compiled"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if any(hasattr(x, "__array_ufunc__") and not isinstance(x, Ragged | np.ndarray) for x in operands):
            return NotImplemented
        if method == "__call__" and not options.keys() & {"out", "where"}:
            if ufunc.signature is None:
                results = ufunc(*(self._aligned(operand) for operand in operands), **options)
                wrapped = [
                    packed(result, self._with_fixed(result))
                    for result in (results if ufunc.nout > 1 else [results])
                ]
                return tuple(wrapped) if ufunc.nout > 1 else wrapped[0]
            by_matrix = (
                ufunc is np.matmul and not isinstance(operands[1], Ragged) and np.ndim(operands[1]) == 2
            )
            if by_matrix and isinstance(self._row_shape[-1], int):
                result = np.matmul(self._values, operands[1], **options)
                return packed(result, self._with_fixed(result))
        raise CheckError(f"this use of np.{ufunc.__name__} on a Ragged needs a diagram: write it in cs.trace")

    def _with_fixed(self, values: NDArray[Any]) -> RowShape:
        """This row shape, with the fixed axes that the values have."""
        fixed = iter(values.shape[1:])
        return tuple(next(fixed) if isinstance(size, int) else size for size in self._row_shape)

    def _aligned(self, operand: Any) -> Any:
        """An operand of an elementwise function, laid out to broadcast against the packed values."""
        if isinstance(operand, Ragged):
            mine, theirs = (
                [None if isinstance(s, int) else s for s in x._row_shape] for x in (self, operand)
            )
            if len(mine) != len(theirs) or not all(map(np.array_equal, mine, theirs)):  # type: ignore[arg-type]
                raise CheckError(f"the rows of {self} and {operand} differ")
            return operand._values
        if np.ndim(operand) == 0:
            return operand
        array = np.asarray(operand)
        shape = (1,) * (self.ndim - array.ndim) + array.shape
        ragged = [axis for axis, size in enumerate(self._row_shape, 1) if not isinstance(size, int)]
        if (
            len(shape) > self.ndim
            or shape[0] not in (1, len(self))
            or any(shape[axis] != 1 for axis in ragged)
        ):
            raise CheckError(f"an array of shape {array.shape} does not broadcast against {self}")
        array = array.reshape(shape).squeeze(tuple(ragged))
        return array if shape[0] == 1 else np.repeat(array, np.diff(self._offsets), axis=0)

    # Results are new values, so `x += 1` rebinds `x` and leaves the packed array alone.
    def _not_in_place(self, other: object) -> NotImplementedType:
        return NotImplemented  # type: ignore[no-any-return]

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _not_in_place
    __imatmul__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _not_in_place


def packed(values: NDArray[Any], row_shape: RowShape) -> Ragged:
    """A Ragged from parts that are known to fit each other."""
    result = object.__new__(Ragged)
    result._fill(values, row_shape)
    return result


def offsets_of(lengths: Lengths) -> Lengths:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _packing_order(row_shape: RowShape) -> list[int]:
    return sorted(range(len(row_shape)), key=lambda axis: isinstance(row_shape[axis], int))


def dim_of(lengths: Lengths) -> RaggedDim:
    import hashlib  # It loads OpenSSL, which most runs do not need.

    name = f"j_{hashlib.blake2b(lengths.tobytes(), digest_size=5).hexdigest()}"
    return RaggedDim(name, int(lengths.min()), int(lengths.max())) if len(lengths) else RaggedDim(name)


def _holds(dtype: np.dtype[Any], fill: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(np.asarray(fill).astype(dtype), fill)


def _brief(lengths: Lengths) -> str:
    return f"[{', '.join(map(str, lengths[:8]))}{', ...' if len(lengths) > 8 else ''}]"


def _numbers(data: ArrayLike, what: str, dtype: DTypeLike | None = None) -> NDArray[Any]:
    try:
        array = np.asarray(data, dtype)
    except (ValueError, OverflowError) as error:
        raise CheckError(f"{what} must be an array of numbers: {error}") from None
    if array.ndim == 0 or array.dtype.kind in "OSUT":
        raise CheckError(f"{what} must be an array of numbers with at least one axis, not {data!r:.60}")
    return array


def _integers(data: ArrayLike, what: str) -> Lengths:
    array = _numbers(data, what)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise CheckError(f"{what} must be one axis of integers, not {array.dtype} of shape {array.shape}")
    return array.astype(np.int64)


def for_any_lengths(type_: Type, names: dict[Dim, Dim]) -> Type:
    """An argument's type with its ragged dims named j0, j1, ... and unbounded. Equal lengths share a name."""

    def renamed(size: Size) -> Size:
        return names.setdefault(size, RaggedDim(f"j{len(names)}")) if isinstance(size, RaggedDim) else size

    return map_sizes(renamed, type_)


def of_examples(given: Sequence[Any]) -> Sequence[Any]:
    """A Ragged that stands for a type stands for rows of any lengths, unless other types are ragged."""
    if any(is_ragged_type(each) for each in given if isinstance(each, Type)):
        return given
    names: dict[Dim, Dim] = {}
    return [for_any_lengths(as_type(each), names) if isinstance(each, Ragged) else each for each in given]
