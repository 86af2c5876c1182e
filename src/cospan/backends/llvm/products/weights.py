"""Bound weights, packed once into panels in the dtype that they are stored in.

After a matrix's panels comes a line that says where the next matrix to be packed lies: its address, its
number of panels and the bytes of one, or zeros. Programs read their weights in about that order.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from cospan.backends.llvm.products.driver import packer_name
from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.jit import shared_library
from cospan.backends.llvm.runtime.target import Target, host_target
from cospan.types.tensors import as_dtype

_SLAB_BYTES = 128 << 20
_PACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 4, ctypes.c_void_p)


class Slabs:
    """Hands out memory from blocks that are large enough for NumPy to ask for huge pages.

    With small pages, the misses in address translation cost a streamed product a third of its speed.
    """

    def __init__(self, expected_bytes: int = 0) -> None:
        self._expected = expected_bytes
        self._rest = np.empty(0, np.uint8)
        self._link = np.empty(3, np.int64)

    def take(self, panels: int, panel_bytes: int) -> np.ndarray[Any, Any]:
        """Room for a matrix, to which the one before it is linked."""
        nbytes = panels * panel_bytes + CACHE_LINE
        if nbytes + CACHE_LINE > len(self._rest):
            self._rest = np.empty(max(nbytes, min(self._expected, _SLAB_BYTES)) + CACHE_LINE, np.uint8)
        start = -self._rest.ctypes.data % CACHE_LINE
        taken, self._rest = self._rest[start : start + nbytes], self._rest[start + nbytes :]
        self._expected -= nbytes - CACHE_LINE
        self._link[:] = taken.ctypes.data, panels, panel_bytes
        self._link = taken[-CACHE_LINE:].view(np.int64)[:3]
        self._link[:] = 0
        return taken


def pack_weights(
    weights: np.ndarray[Any, Any], slabs: Slabs | None = None, target: Target | None = None
) -> np.ndarray[Any, Any]:
    """The bytes of a right operand `[k, n]` as `Packed` needs them, aligned to a cache line."""
    (k, n), width = weights.shape, panel_width(weights.dtype, target)
    packed = (slabs or Slabs()).take(-(-n // width), width * k * weights.itemsize)
    pack_into(packed, weights, target)
    return packed


def panel_width(stored: np.dtype[Any], target: Target | None = None) -> int:
    dtype = as_dtype(stored.newbyteorder("="))
    return Kernel(target or host_target(), dtype, dtype).width


def pack_into(
    packed: np.ndarray[Any, Any], weights: np.ndarray[Any, Any], target: Target | None = None
) -> None:
    weights = weights.astype(weights.dtype.newbyteorder("="), copy=False)
    if any(step % weights.itemsize for step in weights.strides):
        weights = weights.copy()
    pack = _PACK(
        shared_library(packer_name(target or host_target(), as_dtype(weights.dtype))).address("pack")
    )
    steps = (step // weights.itemsize for step in weights.strides)
    pack(weights.ctypes.data, *steps, *weights.shape, packed.ctypes.data)
