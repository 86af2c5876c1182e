"""The memory of calls: one arena for the temporaries, recycled blocks for large results, and guard pages."""

import ctypes
import math
import mmap
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ALIGNMENT = 64
RECYCLED_BYTES = 128 << 10
"""From this size on, the allocator would hand out fresh pages, whose faults cost more than most kernels."""
_BLOCKS_KEPT = 3
_SHRINK_FROM = 64 << 20


def guards_pages() -> bool:
    """Whether COSPAN_GUARD_PAGES asks that any access outside a buffer should crash at once."""
    return os.environ.get("COSPAN_GUARD_PAGES", "") not in ("", "0")


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


def rounded(nbytes: int, multiple: int = ALIGNMENT) -> int:
    return -(-nbytes // multiple) * multiple


def checked_bytes(nbytes: int) -> int:
    if nbytes > sys.maxsize // 2:
        raise MemoryError(f"unable to allocate {nbytes:.3g} bytes")
    return nbytes


def aligned(shape: Sequence[int], dtype: np.dtype[Any], zeros: bool = False) -> Array:
    """A new array that starts on a cache line."""
    nbytes = checked_bytes(math.prod(shape) * dtype.itemsize)
    return _placed((np.zeros if zeros else np.empty)(nbytes + ALIGNMENT, np.uint8), shape, dtype)


def _placed(block: Array, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)


def _made_unreadable(start: ctypes.c_void_p, size: ctypes.c_size_t) -> bool:
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_ulong()
        return bool(ctypes.windll.kernel32.VirtualProtect(start, size, no_access, ctypes.byref(before)))
    return not ctypes.CDLL(None).mprotect(start, size, 0)


def guarded(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """A new array of zeros between two unreadable pages. It touches the second, or the first if
    COSPAN_GUARD_PAGES is `before`."""
    page, nbytes = mmap.PAGESIZE, checked_bytes(math.prod(shape) * dtype.itemsize)
    room = rounded(nbytes, page)
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * page, access=mmap.ACCESS_COPY), np.uint8)
    for start in (0, page + room):
        if not _made_unreadable(ctypes.c_void_p(address_of(pages) + start), ctypes.c_size_t(page)):
            raise MemoryError("unable to protect a guard page")
    leads = os.environ.get("COSPAN_GUARD_PAGES") == "before"
    return np.ndarray(shape, dtype, pages, page if leads else page + room - nbytes)


def guarded_copy(array: Array) -> Array:
    copy = guarded(array.shape, array.dtype)
    copy[...] = array
    return copy


class Arena:
    """Memory for temporaries, with the flag that the trampoline sets while a call is using it."""

    def __init__(self, nbytes: int = 0) -> None:
        self.nbytes = nbytes
        self._block = aligned((ALIGNMENT + nbytes,), np.dtype(np.uint8))
        self._block[:ALIGNMENT] = 0
        self.flag = address_of(self._block)
        self.start = self.flag + ALIGNMENT
        self.recyclers: dict[int, Recycler] = defaultdict(Recycler)
        """One for each result. The flag guards them too."""

    def fitted(self, nbytes: int) -> "Arena":
        """This arena if it suits, else a new one. Sizes that creep up, as in decoding, rarely need one."""
        if nbytes > self.nbytes:
            return Arena(max(nbytes, min(self.nbytes * 3 // 2, nbytes + _SHRINK_FROM)))
        return Arena(nbytes) if self.nbytes > max(_SHRINK_FROM, 16 * nbytes) else self


class Recycler:
    """Makes one result of each call, in the memory of an earlier one that nothing refers to any more."""

    def __init__(self) -> None:
        self._blocks: list[Array] = [np.empty(0, np.uint8)]
        # Every array in a block keeps a reference to it. This is the count when there is none.
        self._unused = self._references(0)

    def _references(self, position: int) -> int:
        return sys.getrefcount(self._blocks[position])

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> Array:
        for position in range(len(self._blocks)):
            fits = nbytes + ALIGNMENT <= len(self._blocks[position]) <= 2 * nbytes
            if fits and self._references(position) == self._unused:
                block = self._blocks.pop(position)
                break
        else:
            block = np.empty(nbytes + ALIGNMENT, np.uint8)
        self._blocks = [block, *self._blocks[: _BLOCKS_KEPT - 1]]
        return _placed(block, shape, dtype)
