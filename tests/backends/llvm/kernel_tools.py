"""Runs hand-built IR on NumPy arrays, for the tests of the runtime, the vector math and the products."""

import ctypes
import mmap
import os

import numpy as np

from cospan.backends.llvm.runtime.builder import Unit
from cospan.backends.llvm.runtime.codegen import Translation
from cospan.backends.llvm.runtime.ir import I64, PTR, VOID
from cospan.backends.llvm.runtime.jit import compile_unit, load_code
from cospan.backends.llvm.runtime.target import named_target, runs_here
from cospan.types.tensors import as_dtype

DTYPE_NAMES = ["f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "bool"]
DTYPES = [as_dtype(name) for name in DTYPE_NAMES]
TARGETS = [target for target in map(named_target, ["host", "sse2"]) if runs_here(target)]
if named_target("host").vector_bytes > 32:
    TARGETS.append(named_target("avx2"))
FOREIGN_TARGETS = [named_target("arm64"), named_target("avx512")]


def name_of(thing):
    return thing.name


def build(body, pointers, integers=0, target=None):
    """A unit whose one function, `kernel`, is `body(b, *pointers, *integers)`."""
    unit = Unit(target)
    b = unit.function("kernel", VOID, [PTR] * pointers + [I64] * integers, export=True)
    body(b, *b.args)
    b.ret_void()
    return unit


def kernel(body, pointers, integers=0, target=None):
    """`body` compiled, as a function of arrays and then integers."""
    library = load_code(compile_unit(build(body, pointers, integers, target)))
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointers, *[ctypes.c_int64] * integers)

    def call(*args):
        function = signature(library.address("kernel"))
        function(*[array.ctypes.data for array in args[:pointers]], *args[pointers:])

    return call


def assembly(unit):
    return Translation(unit, as_assembly=True).object_file().decode()


def guarded(array):
    """A contiguous copy that ends where an unreadable page begins, so that an overrun crashes."""
    if os.name != "posix":
        return array.copy()
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
