"""Bound weights, packed once into panels in the dtype that they are stored in.

After a matrix's panels comes a line that says where the next matrix to be packed lies: its address, its
number of panels and the bytes of one, or zeros. Programs read their weights in about that order.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.products.panels import define_pack_right, is_paired
from cospan.backends.llvm.runtime.builder import Unit, ceil_div
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import I64, PTR, VOID
from cospan.backends.llvm.runtime.jit import shared_library
from cospan.backends.llvm.runtime.memory import address, load, store
from cospan.backends.llvm.runtime.target import Target, host_target
from cospan.types.dtypes import as_dtype

_PANELS_A_TASK = 8
_SLAB_BYTES = 128 << 20
_PACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 4, ctypes.c_void_p)


def build_library(unit: Unit, name: str) -> None:
    dtype = as_dtype(name)
    kernel, raw = Kernel(unit.target, dtype, dtype), as_dtype(f"i{8 * dtype.numpy.itemsize}")
    pack = define_pack_right(unit, kernel, raw, raw)
    b = unit.function("pack", VOID, [PTR, I64, I64, I64, I64, PTR], export=True)
    origin, step, column_stride, k, n, panels = b.args
    span, lanes = _PANELS_A_TASK * kernel.width, kernel.lanes
    with b.parallel_for(ceil_div(n, span)) as (task, _):
        first = task * span
        columns, to = b.least(span, n - first), address(b, panels, raw, first * k)
        b.call_with(pack, address(b, origin, raw, first * column_stride), step, column_stride, k, columns, to)
        if is_paired(dtype):
            with b.loop(0, ceil_div(columns, kernel.width) * kernel.width * k, 2 * lanes) as i:
                place = address(b, to, raw, i)
                weave = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
                store(b, b.shuffle(load(b, place, raw, 2 * lanes), weave), place, raw)
    b.ret_void()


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
    target = target or host_target()
    weights = weights.astype(weights.dtype.newbyteorder("="), copy=False)
    if any(step % weights.itemsize for step in weights.strides):
        weights = weights.copy()
    dtype, (k, n) = as_dtype(weights.dtype), weights.shape
    width = Kernel(target, dtype, dtype).width
    packed = (slabs or Slabs()).take(-(-n // width), width * k * weights.itemsize)
    pack = _PACK(shared_library(f"pack/{target.name}/{dtype.name}").address("pack"))
    pack(
        weights.ctypes.data, *(step // weights.itemsize for step in weights.strides), k, n, packed.ctypes.data
    )
    return packed
