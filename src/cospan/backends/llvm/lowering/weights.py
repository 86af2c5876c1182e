"""The copies of its weights that native code owns. Programs share a copy only if its contents are right.

A read-only array proves nothing: its flag can be set again, and a mapped file can be written by anyone.
"""

import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.backends.llvm.products.weights import Slabs, pack_weights
from cospan.backends.llvm.running.memory import aligned
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.target import host_target

Array = NDArray[Any]

_COPIES: "weakref.WeakValueDictionary[tuple[object, ...], Owned]" = weakref.WeakValueDictionary()
_COMPARED_BYTES = 1 << 20


class Owned(np.ndarray[Any, Any]):
    """An array that no user can reach, and that nothing writes again."""


def snapshot(array: Array) -> Array:
    """The numbers that the array holds now, contiguous and in this machine's byte order."""
    if isinstance(array, Owned):
        return array
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))

    def copy() -> Array:
        result = aligned(array.shape, native.dtype)
        result[...] = native
        return result

    return _shared(array, (), copy, lambda old: _same_bytes(old, native))


def packed_matrix(
    slabs: Slabs, array: Array, offset: int, depth: int, columns: int, down: int, across: int
) -> Array:
    """The panels of the matrix whose element `i, j` is `array.flat[offset + i*down + j*across]`."""
    part = offset, (depth, columns), (down, across)

    def is_current(old: Array) -> bool:  # The last line only says where the next matrix lies.
        return _same_bytes(old[:-CACHE_LINE], _pack(Slabs(), array, *part)[:-CACHE_LINE])

    return _shared(array, (*part, host_target().name), lambda: _pack(slabs, array, *part), is_current)


def _shared(
    array: Array, layout: tuple[object, ...], copy: Callable[[], Array], is_current: Callable[[Array], bool]
) -> Array:
    key = array.ctypes.data, array.dtype, array.shape, array.strides, *layout
    owned = _COPIES.get(key)
    if owned is None or not is_current(owned):
        owned = _COPIES[key] = copy().view(Owned)
    release_pages(array)
    return owned


def _same_bytes(first: Array, second: Array) -> bool:
    a, b = (np.asarray(x).reshape(-1).view(np.uint8) for x in (first, second))
    pieces = (slice(start, start + _COMPARED_BYTES) for start in range(0, len(a), _COMPARED_BYTES))
    return all(np.array_equal(a[piece], b[piece]) for piece in pieces)


def _pack(slabs: Slabs, array: Array, offset: int, shape: tuple[int, int], steps: tuple[int, int]) -> Array:
    flat = array.reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")[offset:]
    strides = [step * flat.strides[0] for step in steps]
    matrix = np.lib.stride_tricks.as_strided(bits, shape, strides, writeable=False)
    return pack_weights(matrix.view(flat.dtype), slabs)


def release_pages(array: Array) -> None:
    """Lets go of the pages of a file that is mapped read-only. Reading them again gets them from the file."""
    mapping: Any = array
    while isinstance(mapping, memoryview) or getattr(mapping, "base", None) is not None:
        mapping = mapping.obj if isinstance(mapping, memoryview) else mapping.base
    is_file = isinstance(mapping, mmap.mmap) and memoryview(mapping).readonly
    if is_file and hasattr(mmap, "MADV_DONTNEED") and array.size:
        low, high = np.lib.array_utils.byte_bounds(array)
        start = low - np.frombuffer(mapping, np.uint8).ctypes.data
        mapping.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, high - low + start % mmap.PAGESIZE)
