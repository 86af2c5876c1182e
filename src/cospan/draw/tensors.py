"""Describe arrays for the explorer: their statistics, and as many elements as a page can hold."""

import base64
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_BINS = 24
_CHUNK = 1 << 16
_ROOM = 2_000_000
"""For the elements of all attention patterns, and again for those of all other tensors."""
_MOST_KEPT = 1 << 18
_FEWEST_KEPT = 64
_FEWEST_IN_SLICE = 256


def _share(count: int, size: int) -> str:
    return f"{100 * count / size:.3g}% ({count:,} of {size:,})"


def _real(array: Array) -> Array:
    return (abs(array) if array.dtype.kind == "c" else array).astype(np.float64)


def _chunks(flat: Array) -> Iterator[Array]:
    """A weight can be too large to widen at once."""
    return (_real(flat[start : start + _CHUNK]) for start in range(0, flat.size, _CHUNK))


def _finite(numbers: Array) -> Array:
    kept = np.isfinite(numbers)
    return numbers if kept.all() else numbers[kept]


@np.errstate(all="ignore")  # A signalling NaN warns when it is widened.
def statistics(value: Any) -> dict[str, object]:
    """Rows of text, and counts in equal bins over the finite range."""
    array = np.asarray(value)
    rows, flat, is_whole = [("shape", str(list(array.shape)))], array.ravel(), array.dtype.kind in "biu"
    if array.size == 0:
        return {"rows": rows}
    if array.size == 1:
        number = array.item() if is_whole or array.dtype.kind == "c" else _real(flat)[0]
        rows.append(("value", str(number) if is_whole else f"{number:.6g}"))
        return {"rows": rows, "nan": bool(number != number)}
    low, high, mean, count, nans, histogram = math.inf, -math.inf, 0.0, 0, 0, None
    for numbers in _chunks(flat):
        finite = _finite(numbers)
        nans += int(np.isnan(numbers).sum()) if finite.size < numbers.size else 0
        low, high = finite.min(initial=low), finite.max(initial=high)
        mean, count = mean + (finite / array.size).sum(), count + finite.size
    rows += [("measured", "by absolute value")] * (array.dtype.kind == "c")
    if count:
        span = f"{flat.min()} to {flat.max()}" if is_whole else f"{low:.4g} to {high:.4g}"
        mean *= array.size / count
        rows += [
            ("range", span),
            ("mean", f"{mean:.0f}" if is_whole and abs(mean) >= 1000 else f"{mean:.4g}"),
        ]
        # Halving first keeps the width of the widest range finite.
        places = ((_finite(part) / 2 - low / 2) / ((high / 2 - low / 2) or 1.0) for part in _chunks(flat))
        bins = (np.minimum((place * _BINS).astype(np.intp), _BINS - 1) for place in places)
        histogram = np.sum([np.bincount(each, minlength=_BINS) for each in bins], axis=0).tolist()
    rows.append(("NaN", _share(nans, array.size) if nans else "none"))
    if nans:
        rows.append(
            ("first NaN", str(list(map(int, np.unravel_index(np.argmax(flat != flat), array.shape)))))
        )
    if infinite := array.size - count - nans:
        rows.append(("infinite", _share(infinite, array.size)))
    return {"rows": rows, "nan": nans > 0, "histogram": histogram}


@np.errstate(all="ignore")
def _elements(array: Array, limit: int) -> dict[str, object]:
    """At most `limit` elements: the first slices, and of each every so many rows and columns."""
    shape = array.shape
    array = array.reshape((1,) * (2 - array.ndim) + shape)
    *outer, height, width = array.shape
    room = min(limit, max(limit // math.prod(outer), _FEWEST_IN_SLICE))
    rows = min(height, max(math.isqrt(room), room // width))
    steps = [-(-height // rows), -(-width // (room // rows))]
    kept = array[..., :: steps[0], :: steps[1]]
    slices = limit // math.prod(kept.shape[-2:])
    for axis in reversed(range(len(outer))):
        kept = kept[(slice(None),) * axis + (slice(slices),)]
        slices //= kept.shape[axis]
    numbers = _real(kept)
    is_exact = array.dtype.kind in "iu" or array.size <= _FEWEST_KEPT
    # The largest element goes near the top of f16's range, which leaves the most room below it.
    exponent = 0 if is_exact else max(math.frexp(abs(_finite(numbers)).max(initial=0))[1] - 15, -1000)
    codes = np.ldexp(numbers, -exponent).astype("<f8" if is_exact else "<f2")
    return {
        "shape": shape,
        "kept": kept.shape,
        "steps": steps,
        "exponent": exponent,
        "width": codes.itemsize,
        "isWhole": array.dtype.kind in "biu",
        "data": base64.b64encode(codes.tobytes()).decode(),
    }


@np.errstate(all="ignore")
def _is_pattern(array: Array) -> bool:
    """Whether the last row of a stack of matrices is a distribution, as in attention."""
    if array.ndim < 2 or array.size == 0 or array.dtype.kind in "biuc":
        return False
    row = _real(array[(-1,) * (array.ndim - 1)])
    return bool(row.min() >= 0 and abs(row.sum() - 1) < 0.01)


def _limit(sizes: Sequence[int]) -> int:
    """The most elements of each tensor for which all fit the room."""
    room = _ROOM
    for index, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - index)):
            return min(max(share, _FEWEST_KEPT), _MOST_KEPT)
        room -= size
    return _MOST_KEPT


def described(values: Sequence[Any]) -> Iterator[dict[str, object]]:
    """Patterns have room of their own, since every row and column of one is read."""
    arrays = list(map(np.asarray, values))
    kinds = list(map(_is_pattern, arrays))
    limits = [
        _limit([a.size for a, kind in zip(arrays, kinds) if kind == wanted]) for wanted in (False, True)
    ]
    for array, kind in zip(arrays, kinds):
        yield statistics(array) | ({"elements": _elements(array, limits[kind])} if array.size > 1 else {})
