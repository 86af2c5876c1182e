"""The NumPy meaning of the primitives for which NumPy has no one function."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ERF_KNOTS_PER_UNIT = 64
ERF_LIMIT = 6  # From here on erf rounds to 1 in f64.


@cache
def erf_series() -> Array:
    """Taylor coefficients of erf at each knot, by the recurrence of the Hermite polynomials."""
    knots = np.arange(ERF_LIMIT * ERF_KNOTS_PER_UNIT + 1) / ERF_KNOTS_PER_UNIT
    rows = [np.array([math.erf(knot) for knot in knots]), 2 / math.sqrt(math.pi) * np.exp(-knots * knots)]
    for n in range(7):
        rows.append(-2 * (knots * (n + 1) * rows[-1] + n * rows[-2]) / ((n + 1) * (n + 2)))
    return np.array(rows)


def erf(x: Array) -> Array:
    work = np.float64 if x.dtype == np.float64 else np.float32
    series = erf_series()[: None if work is np.float64 else 4].astype(work)
    size = np.minimum(np.abs(x.astype(work)), ERF_LIMIT)
    knot = np.rint(np.fmin(size, ERF_LIMIT) * ERF_KNOTS_PER_UNIT)
    offset, index = size - knot / ERF_KNOTS_PER_UNIT, knot.astype(np.intp)
    total = series[-1][index]
    for row in series[-2::-1]:
        total = total * offset + row[index]
    result: Array = np.copysign(total, x.astype(work)).astype(x.dtype)
    return result


def multiply_high(a: Array, b: Array) -> Array:
    half, mask = np.uint64(32), np.uint64(0xFFFFFFFF)
    a_low, a_high, b_low, b_high = a & mask, a >> half, b & mask, b >> half
    middle = a_high * b_low + (a_low * b_low >> half)
    result: Array = a_high * b_high + (middle >> half) + ((middle & mask) + a_low * b_high >> half)
    return result


def converted(dtype: np.dtype[Any], x: Array) -> Array:
    """`astype`, without NumPy's warning that an imaginary part is dropped."""
    return (x.real if x.dtype.kind == "c" and dtype.kind not in "cb" else x).astype(dtype)


def widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Accumulates f16 and bf16 in f32, and rounds once."""

    def run(*arrays: Array) -> Any:
        dtype = arrays[0].dtype
        if dtype.itemsize == 2 and dtype.kind not in "iu":
            return function(*(array.astype(np.float32) for array in arrays)).astype(dtype)
        return function(*arrays)

    vars(run)["unwidened"] = function  # For a caller that knows its dtype.
    return run


def _checked(indices: Array, shape: tuple[int, ...], axis: int) -> Array:
    if indices.dtype.kind == "i" and 0 not in shape:
        return indices  # NumPy checks these itself.
    size = shape[axis]
    if indices.size and not -size <= int(indices.min()) <= int(indices.max()) < size:
        stray = indices.max() if int(indices.max()) >= size else indices.min()
        raise IndexError(f"index {stray} is out of bounds for axis {axis} with size {size}")
    return indices.astype(np.intp, copy=False)


@lru_cache(maxsize=16)
def _grids(shape: tuple[int, ...], extra: int) -> tuple[Array, ...]:
    """The positions along each axis, shaped to broadcast, before `extra` more axes."""
    return tuple(np.arange(n).reshape(-1, *[1] * (len(shape) - k - 1 + extra)) for k, n in enumerate(shape))


def _selector(shape: tuple[int, ...], indices: Array, axis: int, batch: int) -> tuple[Any, ...]:
    """The NumPy index of a gather."""
    indices = _checked(indices, shape, axis)
    if not batch:
        return (*[slice(None)] * axis, indices)
    grids = _grids(shape[:axis], indices.ndim - batch)
    if axis > batch:
        indices = indices.reshape(*shape[:batch], *[1] * (axis - batch), *indices.shape[batch:])
    return (*grids, indices)


def gather(x: Array, indices: Array, axis: int, batch: int, lowered: bool = False) -> Any:
    if lowered and (least := np.min(indices, initial=0)) < -(size := x.shape[axis]):
        raise IndexError(f"index {least + size} is out of bounds for axis {axis} with size {size}")
    return np.asarray(x)[_selector(x.shape, np.asarray(indices), axis, batch)]


def scatter(x: Array, indices: Array, updates: Array, axis: int, batch: int, mode: str) -> Array:
    result = np.array(x)
    selector = _selector(x.shape, np.asarray(indices), axis, batch)
    if mode == "add":
        np.add.at(result, selector, updates)
    else:
        # NumPy does not promise which of two writes to one place wins, so each place is given the last.
        last = np.full(x.shape, -1, np.intp)
        np.maximum.at(last, selector, np.arange(updates.size).reshape(updates.shape))
        written = last >= 0
        result[written] = np.ravel(updates)[last[written]]
    return result


def update_slice(x: Array, update: Array, start: Array, axis: int) -> Array:
    first, length, size = int(start), update.shape[axis], x.shape[axis]
    if not 0 <= first <= size - length:
        raise IndexError(f"{length} entries from {first} are out of bounds for axis {axis} with size {size}")
    result = np.array(x)
    result[(*[slice(None)] * axis, slice(first, first + length))] = update
    return result
