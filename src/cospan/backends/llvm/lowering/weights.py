"""The copies of its weights that native code owns. Programs share a copy only if its contents are right.

A read-only array proves nothing: its flag can be set again, and a mapped file can be written by anyone.
"""

import io
import math
import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.backends.llvm.products.blocks import block_panel_width, panel_runs
from cospan.backends.llvm.products.weights import Slabs, pack_into, pack_weights, panel_width
from cospan.backends.llvm.running.memory import aligned, rounded
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.target import host_target
from cospan.types.blocks import BlockFormat

Array = NDArray[Any]

_COPIES: "weakref.WeakValueDictionary[tuple[object, ...], Owned]" = weakref.WeakValueDictionary()
_COMPARED_BYTES = 1 << 20
_STRETCH_BYTES = 4 << 20
_MAPPED_AT_ONCE = 2 << 20
"""Reading one byte of a file may map so many around it."""


class Owned(np.ndarray[Any, Any]):
    """An array that nothing writes again: no user can reach it, or it lies in `bytes`."""


def frozen(pieces: Sequence[Array]) -> Array:
    """Arrays of one type, stacked where nothing can write, so that compiled code needs no copy of its own."""
    memory = io.BytesIO()
    for piece in pieces:
        memory.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        release_pages(piece)
    return Owned((len(pieces), *pieces[0].shape), pieces[0].dtype, memory.getvalue()).view(np.ndarray)


def _is_frozen(array: object) -> bool:
    while isinstance(array, np.ndarray) and not isinstance(array, Owned):
        array = array.base
    return isinstance(array, Owned)


def snapshot(array: Array) -> Array:
    """The numbers that the array holds now, contiguous and in this machine's byte order."""
    if isinstance(array, Owned) or (array.flags.c_contiguous and _is_frozen(array)):
        return array
    if not array.ndim:
        return snapshot(array[None]).reshape(())
    dtype = array.dtype.newbyteorder("=")

    def copy() -> Array:
        result = aligned(array.shape, dtype)
        for rows in stretches(array):
            result[rows] = array[rows]
        return result

    def is_current(old: Array) -> bool:
        return all(
            _same_bytes(old[rows], np.ascontiguousarray(array[rows], dtype)) for rows in stretches(array)
        )

    return _shared(array, (), copy, is_current)


def packed_matrix(
    slabs: Slabs, array: Array, offset: int, depth: int, columns: int, down: int, across: int
) -> Array:
    """The panels of the matrix whose element `i, j` is `array.flat[offset + i*down + j*across]`."""
    flat = array.reshape(-1)
    bits, strides = (
        flat.view(f"u{flat.itemsize}")[offset:],
        [step * flat.strides[0] for step in (across, down)],
    )
    by_column = np.lib.stride_tricks.as_strided(bits, (columns, depth), strides, writeable=False)
    by_column, width = by_column.view(flat.dtype), panel_width(flat.dtype)
    column_bytes = depth * flat.itemsize

    def parts() -> Iterator[tuple[Array, slice]]:
        """Some whole panels' columns, and where their bytes go."""
        for part in stretches(by_column, width):
            yield by_column[part].T, slice((part.start or 0) * column_bytes, None)

    def copy() -> Array:
        packed = slabs.take(-(-columns // width), width * column_bytes)
        for matrix, place in parts():
            pack_into(packed[place], matrix)
        return packed

    def is_current(old: Array) -> bool:  # The last line only says where the next matrix lies.
        fresh = ((pack_weights(matrix)[:-CACHE_LINE], place) for matrix, place in parts())
        return all(_same_bytes(old[place][: len(panels)], panels) for panels, place in fresh)

    return _shared(array, (offset, depth, columns, down, across, host_target().name), copy, is_current)


def packed_blocks(
    slabs: Slabs, array: Array, format: BlockFormat, offset: int, rows: int, depth: int, stride: int
) -> Array:
    """The panels of quantised rows that lie `stride` apart in `array.flat`. Zeros fill the last one."""
    width, flat = block_panel_width(host_target()), array.reshape(-1)[offset:]
    count, step = depth // format.size, flat.strides[0]
    shape, strides = (rows, count, format.nbytes), (stride * step, format.nbytes * step, step)
    stored = np.lib.stride_tricks.as_strided(flat, shape, strides, writeable=False)

    def parts() -> Iterator[tuple[Array, slice]]:
        for part in stretches(stored, width):
            own = stored[part]
            own = np.pad(own, [(0, -len(own) % width), (0, 0), (0, 0)]).reshape(-1, width, *shape[1:])
            panels = np.empty((len(own), count, format.nbytes * width), np.uint8)
            for first, size, length in panel_runs(format):
                run = own[..., first : first + size * length].view(f"u{size}").transpose(0, 2, 3, 1)
                place = panels[..., first * width : (first + size * length) * width].view(run.dtype)
                place.reshape(run.shape)[...] = run
            start = (part.start or 0) * count * format.nbytes
            yield panels.reshape(-1), slice(start, start + panels.size)

    def copy() -> Array:
        packed = slabs.take(-(-rows // width), width * count * format.nbytes)
        for panels, place in parts():
            packed[place] = panels
        return packed

    def is_current(old: Array) -> bool:
        return all(_same_bytes(old[place], panels) for panels, place in parts())

    return _shared(array, (format.name, offset, rows, depth, stride, width), copy, is_current)


def derived(
    slabs: Slabs,
    array: Array,
    layout: tuple[object, ...],
    dtype: np.dtype[Any],
    shape: Sequence[int],
    fill: Callable[[Array, Array], None],
) -> Array:
    """What `fill(array, result)` writes. `layout` tells it from others of the same type."""

    def copy() -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        fill(array, result := slabs.take(1, nbytes)[:nbytes].view(dtype).reshape(shape))
        return result

    def is_current(old: Array) -> bool:
        fill(array, fresh := np.empty(shape, dtype))
        return _same_bytes(old, fresh)

    return _shared(array, (*layout, dtype, *shape), copy, is_current)


def is_packed(array: Array) -> bool:
    """Whether some program holds panels of it."""
    return any(key[:4] == _place(array) and len(key) > 4 for key in list(_COPIES))


def _place(array: Array) -> tuple[object, ...]:
    return array.ctypes.data, array.dtype, array.shape, array.strides


def stretches(array: Array, multiple: int = 1) -> Iterator[slice]:
    """Slices of its first axis. After each, the mapped pages are let go, so that a file is never resident."""
    rows = max(_STRETCH_BYTES * len(array) // max(array.nbytes, 1) // multiple, 1) * multiple
    is_in_order = array.strides[0] == max(array.strides)
    for start in range(0, len(array), rows) if is_in_order else ():
        yield slice(start, start + rows)
        release_pages(array[start : start + rows])
    if not is_in_order:
        yield slice(None)
        release_pages(array)


def _shared(
    array: Array, layout: tuple[object, ...], copy: Callable[[], Array], is_current: Callable[[Array], bool]
) -> Array:
    key = *_place(array), *layout
    owned = _COPIES.get(key)
    if owned is None or not is_current(owned):
        owned = _COPIES[key] = copy().view(Owned)
    release_pages(array)
    return owned


def _same_bytes(first: Array, second: Array) -> bool:
    a, b = (np.asarray(x).reshape(-1).view(np.uint8) for x in (first, second))
    pieces = (slice(start, start + _COMPARED_BYTES) for start in range(0, len(a), _COMPARED_BYTES))
    return all(np.array_equal(a[piece], b[piece]) for piece in pieces)


def release_pages(array: Array) -> None:
    """Lets go of the pages of a file that is mapped read-only. Reading them again gets them from the file."""
    mapping: Any = array
    while isinstance(mapping, memoryview) or getattr(mapping, "base", None) is not None:
        mapping = mapping.obj if isinstance(mapping, memoryview) else mapping.base
    is_file = isinstance(mapping, mmap.mmap) and memoryview(mapping).readonly
    if is_file and hasattr(mmap, "MADV_DONTNEED") and array.size:
        low, high = np.lib.array_utils.byte_bounds(array)
        origin = np.frombuffer(mapping, np.uint8).ctypes.data
        start = (low - origin) // _MAPPED_AT_ONCE * _MAPPED_AT_ONCE
        mapping.madvise(mmap.MADV_DONTNEED, start, rounded(high - origin, _MAPPED_AT_ONCE) - start)
