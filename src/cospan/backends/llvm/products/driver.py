"""The shared libraries of products: one for each way to multiply, and one that packs weights."""

from __future__ import annotations

from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.products.panels import define_pack_right, is_paired
from cospan.backends.llvm.runtime.builder import Unit, ceil_div
from cospan.backends.llvm.runtime.ir import I64, PTR, VOID
from cospan.backends.llvm.runtime.jit import FAMILIES
from cospan.backends.llvm.runtime.memory import address, load, store
from cospan.backends.llvm.runtime.target import Target
from cospan.types.blocks import FORMATS
from cospan.types.tensors import DType, as_dtype

_PANELS_A_TASK = 8


def library_name(kernel: Kernel, method: str, layout: str) -> str:
    """The name of its one function too."""
    stored = (kernel.format or kernel.stored).name
    return f"product/{kernel.target.name}/{kernel.dtype.name}/{stored}/{method}/{layout}"


def packer_name(target: Target, dtype: DType) -> str:
    return f"pack/{target.name}/{dtype.name}"


def _build_product(unit: Unit, dtype: str, stored: str, method: str, layout: str) -> None:
    # Imported here, since the cache usually has the library.
    from cospan.backends.llvm.products.quantised import define_quantised
    from cospan.backends.llvm.products.streamed import define_streamed
    from cospan.backends.llvm.products.thin import define_thin
    from cospan.backends.llvm.products.tiled import define_tiled

    format = FORMATS.get(stored)
    kernel = Kernel(unit.target, as_dtype(dtype), as_dtype("u8" if format else stored), format)
    name = library_name(kernel, method, layout)
    if format and layout != "rows":
        define_quantised(unit, name, kernel, method, layout)
    elif method == "thin":
        define_thin(unit, name, kernel)
    elif method == "tiled":
        define_tiled(unit, name, kernel, layout)
    else:
        define_streamed(unit, name, kernel, layout, 2 if method == "paired" else 1)


def _build_packer(unit: Unit, name: str) -> None:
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


def _build_tile(unit: Unit, *arguments: str) -> None:
    from cospan.backends.llvm.convolution.tiles import build_tile

    build_tile(unit, *arguments)


FAMILIES.update(product=_build_product, pack=_build_packer, tile=_build_tile)
