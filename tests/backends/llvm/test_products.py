"""Matrix products against NumPy. Operands are small integers, so every result must be exact."""

import itertools

import numpy as np
import pytest

import cospan as cs
from cospan.backends.llvm.elementwise import emit_elementwise
from cospan.backends.llvm.products.calls import Matrix, Packed, emit_matmul
from cospan.backends.llvm.products.weights import Slabs, pack_weights
from cospan.backends.llvm.runtime import jit
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.jit import compile_unit, library_unit
from cospan.backends.llvm.runtime.memory import address, load, store
from cospan.backends.llvm.runtime.target import Target
from cospan.types.tensors import bf16, f16, f32, f64, u64
from tests.backends.llvm.compiled_tools import compiled
from tests.backends.llvm.kernel_tools import DTYPES, FOREIGN_TARGETS, TARGETS, build, guarded, kernel, name_of

pytestmark = pytest.mark.emulated

SMALL = [
    (1, 1, 1),
    (1, 37, 19),
    (3, 9, 70),
    (2, 3, 0),
    (7, 5, 0),
    (0, 4, 4),
    (4, 0, 4),
    (5, 8, 3),
    (13, 35, 21),
]
LARGE = [
    (9, 11, 4101),
    (1, 3300, 130),
    (4, 300, 1100),
    (55, 150, 1100),
    (601, 530, 40),
    (700, 140, 520),
    (200, 10, 300),
    (17, 4200, 50),
    (128, 100, 5000),
    (5, 256, 4096),
]


def operand(dtype, shape, seed):
    rng = np.random.default_rng(seed)
    if dtype.kind in "iu":
        return rng.integers(0, 2**64, shape, "u8").astype(dtype.numpy)
    return rng.random(shape) < 0.2 if dtype.kind == "b" else rng.integers(-4, 5, shape).astype(dtype.numpy)


def expected(x, y):
    return x @ y if x.dtype.kind in "iub" else (x.astype("f8") @ y.astype("f8")).astype(x.dtype)


def laid_out(array, layout):
    if layout == "columns":
        return guarded(array.T).T
    return guarded(np.repeat(array[::-1], 2, 1))[::-1, ::2] if layout == "strided" else guarded(array)


def product(dtype, stored, left_layout, right_layout):
    def body(b, x, y, out, m, n, k, *strides):
        def matrix(pointer, layout, row_stride, column_stride, dtype):
            row_stride = 1 if layout == "columns" else row_stride
            return Matrix(pointer, row_stride, 1 if layout == "rows" else column_stride, dtype=dtype)

        right = (
            Packed(y, stored) if right_layout == "packed" else matrix(y, right_layout, *strides[2:], stored)
        )
        emit_matmul(
            b, dtype, matrix(x, left_layout, *strides[:2], None), right, Matrix(out, n, 1), m=m, n=n, k=k
        )

    return body, 3, 7


def check(dtype, stored, left_layout, right_layout, shapes, target=None):
    run = kernel(*product(dtype, stored, left_layout, right_layout), target)
    for (m, n, k), source in zip(shapes, itertools.cycle(["rows", "columns", "strided"])):
        x = laid_out(operand(dtype, (m, k), 0), left_layout)
        y = laid_out(operand(stored, (k, n), 1), source if right_layout == "packed" else right_layout)
        out = guarded(np.ones((m, n), dtype.numpy))
        right = guarded(pack_weights(y, target=target)) if right_layout == "packed" else y
        run(
            x,
            right,
            out,
            m,
            n,
            k,
            *(stride // array.itemsize for array in (x, y) for stride in array.strides),
        )
        assert np.array_equal(out, expected(x, y)), (m, n, k)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=name_of)
@pytest.mark.parametrize("right", ["rows", "columns", "strided", "packed"])
@pytest.mark.parametrize("left", ["rows", "columns", "strided"])
@pytest.mark.heavy
def test_layouts(left, right, target):
    check(f32, f32, left, right, SMALL + LARGE, target)


@pytest.mark.parametrize("right", ["rows", "columns", "packed"])
@pytest.mark.parametrize(
    "dtype", [d for d in DTYPES if d.name not in ("f32", "u16", "u32", "i64")], ids=name_of
)
@pytest.mark.heavy
def test_dtypes(dtype, right):
    check(dtype, dtype, "columns" if right == "rows" else "rows", right, SMALL + LARGE[:4])


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
@pytest.mark.parametrize("dtype, stored", [(f32, bf16), (f32, f16), (u64, u64), (f64, f64)], ids=name_of)
def test_other_tiles_on_every_target(dtype, stored, target):
    for right in ("packed", "columns"):
        check(dtype, stored, "rows", right, SMALL + LARGE[:4], target)


THIN = [
    *itertools.product([1, 4, 9, 21], [1, 3, 16], [0, 1, 5, 131]),
    (3001, 3, 3),
    (3, 3001, 3),
    (301, 300, 2),
    (1, 3, 9001),
    (13, 14, 4101),
    (1203, 2, 4101),
]


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
@pytest.mark.parametrize(
    "dtype, left, right", [(f32, "rows", "rows"), (f64, "columns", "rows"), (f64, "strided", "columns")]
)
def test_thin_tiles(dtype, left, right, target):
    check(dtype, dtype, left, right, THIN, target)


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("epilogue", [np.asarray, np.abs], ids=["plain", "fused"])
def test_what_a_thin_tile_reads_past_a_row_is_in_no_result(epilogue, is_fixed):
    def function(x, y):
        return x @ y if epilogue is np.asarray else epilogue(x @ y)

    general = compiled(function, f32["m", "k"], f32["k", "n"])
    for m, n, k in [(3, 11001, 3), (1203, 7, 5001)] if is_fixed else THIN:
        x, y = operand(f32, (m, k), 0), operand(f32, (k, n), 1)
        x[m // 2, : k // 2], y[k // 2 :, 0] = np.inf, np.nan if n > 1 else 1
        fast = compiled(function, f32[m, k], f32[k, n]) if is_fixed else general
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(fast(x, y), epilogue(np.einsum("ik,kj", x, y)))


def check_symmetric(dtype, layout, target=None):
    run = kernel(*product(dtype, dtype, layout, "columns" if layout == "rows" else "rows"), target)
    for n, k in [(0, 130), (1, 130), (17, 129), (65, 130), (128, 128), (71, 4101), (203, 601), (701, 131)]:
        x, out = laid_out(operand(dtype, (n, k), 0), layout), guarded(np.ones((n, n), dtype.numpy))
        strides = [stride // x.itemsize for stride in x.strides]
        run(x, x, out, n, n, k, *strides, *strides[::-1])
        assert np.array_equal(out, expected(x, x.T)), (n, k)


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
@pytest.mark.parametrize("dtype, layout", [(f32, "rows"), (f64, "columns")])
def test_a_matrix_times_its_transpose(dtype, layout, target):
    check_symmetric(dtype, layout, target)


@pytest.mark.parametrize("threads", [1, None])
@pytest.mark.parametrize("sizes", [(300, 603), (4100, 67), ("k", "n")], ids=str)
def test_each_half_of_a_symmetric_product_has_its_own_epilogue(sizes, threads):
    fast = compiled(lambda x, y: y + x.T @ x, f32[sizes], f32[sizes[1], sizes[1]], threads=threads)
    k, n = (200, 333) if "k" in sizes else sizes
    x, y = operand(f32, (k, n), 0), operand(f32, (n, n), 1)
    x[3, 5], x[7, -2] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(fast(x, y), y + np.einsum("ki,kj", x, x))


@pytest.mark.parametrize("m, n, k", [(1, 50, 9), (20, 1, 30), (9, 10, 8), (70, 83, 600)])
@pytest.mark.parametrize("lanes", [None, 64])
def test_static_sizes_broadcast_batches_and_a_residual_in_place(m, n, k, lanes):
    def body(b, x, y, out, plain):
        def add(batch, row, column, value, count):
            place = address(b, out, f32, ((batch[0] * 3 + batch[1]) * m + row) * n + column)
            before = load(b, place, f32, value.type.count, count)
            store(b, emit_elementwise(b, "add", f32, [before, value]), place, f32, count)

        left, right = Matrix(x, k, 1, (m * k, 0)), Matrix(y, n, 1, (0, k * n))
        for result in (add, Matrix(plain, n, 1, (3 * m * n, m * n))):
            emit_matmul(b, f32, left, right, result, m=m, n=n, k=k, batch=(2, 3), lanes=lanes)

    x, y, residual = operand(f32, (2, 1, m, k), 0), operand(f32, (3, k, n), 1), operand(f32, (2, 3, m, n), 2)
    out, plain = guarded(residual), guarded(residual)
    kernel(body, 4)(guarded(x), guarded(y), out, plain)
    assert np.array_equal(plain, x @ y)
    assert np.array_equal(out, residual + x @ y)


def test_packed_matrices_are_linked_to_the_next():
    slabs = Slabs(1 << 20)
    first, second = (pack_weights(operand(f32, (k, 128), 0), slabs) for k in (3, 5))
    start, panels, panel_bytes = first[-CACHE_LINE:].view("i8")[:3]
    assert (start, panels * panel_bytes) == (second.ctypes.data, 5 * 128 * 4)
    assert not second[-CACHE_LINE:].view("i8")[:3].any()


@pytest.mark.parametrize("threads", [1, None])
def test_products_inside_a_parallel_loop(threads):
    def body(b, x, packed, out):
        with b.parallel_for(9) as (m, _):
            result = Matrix(address(b, out, f32, m * 8 * 300), 300, 1)
            emit_matmul(
                b, f32, Matrix(x, 200, 1), Packed(packed, bf16), result, m=m, n=300, k=200, threads=threads
            )

    x, y, out = operand(f32, (8, 200), 0), operand(bf16, (200, 300), 1), np.zeros((9, 8, 300), "f4")
    kernel(body, 3)(x, pack_weights(y), out)
    assert np.array_equal(out, np.tri(9, 8, -1)[:, :, None] * expected(x, y))


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.heavy
def test_the_tiles_of_machines_with_32_registers(vector_bytes, monkeypatch):
    """LLVM splits vectors that this CPU lacks, so the shapes used on Arm and AVX-512 can run here."""
    monkeypatch.setenv("COSPAN_CACHE", "off")
    monkeypatch.setattr(Target, "vector_bytes", vector_bytes)
    monkeypatch.setattr(Target, "registers", 32)
    monkeypatch.setattr(jit, "_shared", {"pool/host": jit.shared_library("pool/host")})
    for dtype, stored, right in [(f32, bf16, "packed"), (f32, f32, "columns"), (u64, u64, "rows")]:
        check(dtype, stored, "columns" if right == "rows" else "rows", right, SMALL + LARGE[:4])
    check(f32, f32, "rows", "rows", THIN)
    check_symmetric(f32, "columns")


@pytest.mark.parametrize("target", FOREIGN_TARGETS, ids=name_of)
@pytest.mark.heavy
def test_libraries_for_other_machines_are_emitted(target):
    for dtype, stored, right in [(f32, bf16, "packed"), (u64, u64, "columns"), (f64, f64, "rows")]:
        code = compile_unit(build(*product(dtype, stored, "rows", right), target))
        for name in set(code.imports) - {"pool/host"}:
            assert compile_unit(library_unit(name)).exports == (name,)


@pytest.mark.parametrize(("rows", "columns"), [(3, 70), (2, 40), (1, 100)])
def test_threads_cut_a_few_long_dot_products_inside_a_vector(rows, columns):
    random, before = np.random.default_rng(0), cs.thread_count()
    x, y = (random.integers(-3, 4, (count, 2048)).astype("f8") for count in (rows, columns))
    cs.set_thread_count(3)
    try:
        np.testing.assert_array_equal(cs.trace(lambda x, y: x @ y.T, x, y).compile()(x, y), x @ y.T)
    finally:
        cs.set_thread_count(before)
