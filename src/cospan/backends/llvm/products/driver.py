"""The shared libraries of products: one function each, named as its library is."""

from __future__ import annotations

from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.products.streamed import define_streamed
from cospan.backends.llvm.products.tiled import define_tiled
from cospan.backends.llvm.runtime.builder import Unit
from cospan.types.dtypes import as_dtype


def library_name(kernel: Kernel, method: str, layout: str) -> str:
    return f"product/{kernel.target.name}/{kernel.dtype.name}/{kernel.stored.name}/{method}/{layout}"


def build_library(unit: Unit, dtype: str, stored: str, method: str, layout: str) -> None:
    kernel = Kernel(unit.target, as_dtype(dtype), as_dtype(stored))
    name = library_name(kernel, method, layout)
    if method == "tiled":
        define_tiled(unit, name, kernel, packed=layout == "packed")
    else:
        define_streamed(unit, name, kernel, layout)
