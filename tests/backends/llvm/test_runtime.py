"""Targets, IR helpers, loads and stores, and the JIT."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cospan.backends.llvm.runtime.codegen import Translation
from cospan.backends.llvm.runtime.jit import compile_unit, library_unit, load_code
from cospan.backends.llvm.runtime.memory import address, load, store
from cospan.backends.llvm.runtime.target import host_target, named_target
from cospan.support.errors import CospanError
from cospan.types.tensors import bf16, f16, f32, i64
from tests.backends.llvm.kernel_tools import DTYPES, TARGETS, assembly, build, guarded, kernel, name_of

pytestmark = pytest.mark.emulated


def copier(source, result, lanes=8, strided=False):
    def body(b, x, y, n, step):
        def vector(i, count):
            stride = step if strided else 1
            value = load(b, address(b, x, source, i * stride), source, lanes, count, stride)
            store(b, value, address(b, y, result, i * stride), result, count, stride)

        b.vector_loop(0, n, lanes, vector)

    return body


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
@pytest.mark.parametrize("dtype", [d for d in DTYPES if d.kind != "u"], ids=name_of)
def test_partial_and_strided_accesses_stay_in_bounds(target, dtype):
    for step in (1, 3):
        copy = kernel(copier(dtype, dtype, strided=step > 1), 2, 2, target)
        for n in range(1, 20):
            x = guarded(np.arange(1, (n - 1) * step + 2).astype(dtype.numpy))
            y, expected = guarded(np.zeros_like(x)), np.zeros_like(x)
            copy(x, y, n, step)
            expected[::step] = x[::step]
            assert np.array_equal(y, expected)


@pytest.mark.parametrize("stride", [0, 1, -1])
def test_lanes_past_the_count_read_as_zero(stride):
    def body(b, x, y, count):
        store(b, load(b, address(b, x, f32, 2), f32, 8, count, stride), y, f32)

    x, y = np.arange(1, 6, dtype="f4"), np.ones(8, "f4")
    kernel(body, 2, 1)(x, y, 3)
    assert y.tolist() == [3, 3 + stride, 3 + 2 * stride, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
@pytest.mark.parametrize("half", [f16, bf16], ids=name_of)
def test_every_half_converts_as_in_numpy(target, half):
    def same(x, y):
        nan = np.isnan(y)
        return np.array_equal(np.isnan(x), nan) and x[~nan].tobytes() == y[~nan].tobytes()

    with np.errstate(all="ignore"):
        halves = np.arange(1 << 16, dtype="u2").view(half.numpy)
        wide = np.empty(halves.size, "f4")
        kernel(copier(half, f32), 2, 2, target)(halves, wide, wide.size, 1)
        assert same(wide, halves.astype("f4"))

        ties = (wide[:-1].astype("f8") + wide[1:]) / 2
        near_ties = ties.astype("f4").view("i4")[:, None] + np.arange(-1, 2, dtype="i4")
        anything = np.random.default_rng(0).integers(-(2**31), 2**31, 100_000, dtype="i4")
        floats = np.concatenate([near_ties.ravel(), anything]).view("f4")
        narrow = np.empty(floats.size, half.numpy)
        kernel(copier(f32, half), 2, 2, target)(floats, narrow, floats.size, 1)
        assert same(narrow, floats.astype(half.numpy))


def test_index_arithmetic_and_loops_follow_python():
    def formula(x, y):
        return (3 * x + y - 1) // 2 + (100 - x) % (y + 1) - x * 0 + -y

    def body(b, out, x, y):
        total = b.variable(0)
        with b.loop(y, x, 2) as i:
            total.set(total.get() + i)
        for position, value in enumerate([formula(x, y), total.get(), b.least(x, y), b.pick(x > y, 1, x)]):
            store(b, b.i64(value), address(b, out, i64, position), i64)

    run, out = kernel(body, 1, 2), np.zeros(4, "i8")
    for x, y in [(9, 2), (2, 9), (4, 4)]:
        run(out, x, y)
        assert out.tolist() == [formula(x, y), sum(range(y, x, 2)), min(x, y), 1 if x > y else x]


def test_the_environment_chooses_the_target(monkeypatch):
    monkeypatch.setenv("COSPAN_TARGET", "mmx")
    with pytest.raises(CospanError, match="must be one of"):
        host_target()
    if named_target("host").is_x86:
        monkeypatch.setenv("COSPAN_TARGET", "sse2")
        assert host_target().lanes(f32) == 4
        assert "ymm" not in assembly(build(copier(f32, f32), 2, 2))
        monkeypatch.setenv("COSPAN_TARGET", "arm64")
        with pytest.raises(CospanError, match="cannot run"):
            host_target()


def test_foreign_code_is_emitted():
    assert "zmm" in assembly(build(copier(bf16, f32, 16), 2, 2, named_target("avx512")))
    assert "fcvtl" in assembly(build(copier(f16, f32), 2, 2, named_target("arm64")))
    assert "isb" in assembly(library_unit("pool/arm64"))


def test_threads_compile_at_once():
    def run(number):
        out = np.zeros(1, "i8")
        kernel(lambda b, out: store(b, b.i64(number), out, i64), 1)(out)
        return out[0]

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(run, range(16))) == list(range(16))


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's map of the process")
def test_dropped_code_is_unmapped():
    def is_executable(place):
        with open("/proc/self/maps") as maps:
            rows = [line.split()[:2] for line in maps]
        spans = [[int(end, 16) for end in span.split("-")] for span, mode in rows if "x" in mode]
        return any(start <= place < end for start, end in spans)

    library = load_code(compile_unit(build(copier(f32, f32), 2, 2)))
    place = library.address("kernel")
    assert is_executable(place)
    del library
    gc.collect()
    assert not is_executable(place)


def test_an_abandoned_translation_is_freed_in_order():
    unit = build(lambda b: None, 0)
    cycle = [Translation(unit)]
    cycle[0].wait()
    cycle.append(cycle)
    del cycle
    gc.collect()
