"""The native sorts and searches against NumPy's stable ones, bit for bit."""

import os

import numpy as np
import pytest

import cospan as cs
from cospan.types.tensors import as_dtype
from tests.backends.llvm.compiled_tools import assert_same, compiled, loops_of, normal

LENGTHS = [*range(36), 63, 64, 65, 127, 129, 256, 257, 300, 1000, 4099, 70_001]


def _rows(rng, dtype, length):
    """Wide keys, few distinct ones, keys that differ only in their last bits, and regular orders."""
    wide = rng.integers(0, 256, length * dtype.itemsize, "u1").view(dtype)
    limits = (np.finfo if dtype.kind == "f" else np.iinfo)(dtype)
    ends = [limits.min, limits.max, 0, 1, *[-0.0, np.nan, -np.nan, np.inf, -np.inf] * (dtype.kind == "f")]
    few = rng.choice(np.array(ends, dtype), length)
    bits = few.view(f"u{dtype.itemsize}")
    close = (bits ^ rng.integers(0, 8, length, bits.dtype)).view(dtype)
    rising = np.arange(length).astype(dtype)
    patterns = rising, np.minimum(rising, rising[::-1]), np.roll(rising, -1), np.ones(length, dtype)
    return wide, few, close, *patterns


def _assert_bits(got, wanted):
    assert got.dtype == wanted.dtype
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), wanted.view(f"u{got.itemsize}"))


def _orders(x):
    def sort(y):
        return np.sort(y, stable=True)

    def argsort(y):
        return np.argsort(y, stable=True)

    other = x[::-1]
    return sort(x), argsort(x), sort(other)[:5], argsort(other)[-7:], argsort(x[1:])[:3]


def _cases():
    for target in "host", "avx2", "sse2":
        for dtype in "f4", "f8", "i4", "i8", "u4", "u8", "i2":
            is_quick = (target, dtype) in (("host", "f4"), ("host", "f8"), ("avx2", "i8"))
            marks = [pytest.mark.emulated] * (target == "host" and is_quick) + [pytest.mark.slow] * (
                not is_quick
            )
            yield pytest.param(target, np.dtype(dtype), marks=marks, id=f"{target}-{dtype}")


@pytest.mark.parametrize(("target", "dtype"), list(_cases()))
def test_sorts_are_stable_and_stay_in_their_arrays(target, dtype, monkeypatch):
    from cospan.backends.llvm.runtime.target import named_target, runs_here

    if not runs_here(named_target(target)):
        pytest.skip(f"this CPU has no {target}")
    monkeypatch.setenv("COSPAN_TARGET", target)
    if os.name == "posix":
        monkeypatch.setenv("COSPAN_GUARD_PAGES", "before" if dtype.itemsize == 8 else "after")
    fast, rng = compiled(_orders, as_dtype(dtype)["n"], threads=3), np.random.default_rng(0)
    with np.errstate(all="ignore"):
        for x in (row for length in LENGTHS for row in _rows(rng, dtype, length)):
            for got, wanted in zip(fast(x), _orders(x), strict=True):
                _assert_bits(got, wanted)


def _assert_partitioned(got, x, *places):
    wanted = np.sort(x)
    _assert_bits(*(np.sort(each.view(f"u{x.itemsize}")) for each in (got, x)))
    for place in places:
        sides = [np.sort(part) for part in np.split(got, [place % x.shape[-1], place % x.shape[-1] + 1], -1)]
        np.testing.assert_array_equal(np.concatenate(sides, -1), wanted)


@pytest.mark.parametrize("dtype", [np.dtype(name) for name in ("f4", "f8", "i8")])
def test_a_partition_has_every_element_on_its_side(dtype):
    def partitions(x):
        middle, top = np.argpartition(x, len(x) // 2), np.argpartition(x, -1)
        return x[middle], np.partition(x, len(x) // 2), np.partition(x, (0, -1)), middle, top[-1:]

    fast, alone = (compiled(partitions, as_dtype(dtype)["n"], threads=threads) for threads in (3, 1))
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        for length in LENGTHS[1:]:
            for x in (*_rows(rng, dtype, length), rng.permutation(length).astype(dtype)):
                taken, values, ends, middle, top = results = fast(x)
                _assert_partitioned(taken, x, length // 2)
                _assert_partitioned(values, x, length // 2)
                _assert_partitioned(ends, x, 0, -1)
                _assert_bits(taken, x[middle])
                np.testing.assert_array_equal(x[top], np.sort(x)[-1:])
                for got, wanted in zip(results, alone(x)):
                    _assert_bits(got, wanted)


@pytest.mark.parametrize("dtype", ["f2", "c8"])
def test_a_partition_of_columns(dtype):
    x = normal(700, 3).astype(dtype)
    got = cs.jit(lambda x: np.partition(x, -300, axis=0))(x)
    _assert_partitioned(np.ascontiguousarray(got.T), np.ascontiguousarray(x.T), -300)


def test_a_sort_of_values_finds_no_positions():
    fast = compiled(lambda x: np.sort(x, axis=0), cs.f32["n", 3])
    kinds = [
        step.kind for kernel in fast._machine.plan.kernels for each in kernel.stages for step in each.code
    ]
    assert "sort" in kinds and "argsort" not in kinds


@pytest.mark.parametrize("dtype", [np.dtype("f8"), np.dtype("u4")])
def test_bisection_puts_ties_and_nans_where_numpy_does(dtype):
    def search(table, x):
        places = np.searchsorted(table, x), np.searchsorted(table, x, "right"), np.searchsorted(table, x[0])
        return *places, np.isin(x, table[::-1]), np.isin(x, x[:3])

    fast, rng = compiled(search, as_dtype(dtype)["n"], as_dtype(dtype)[77]), np.random.default_rng(0)
    assert "count_before" in str(loops_of(fast))
    with np.errstate(all="ignore"):
        for length in LENGTHS[:-2]:
            for table, x in zip(_rows(rng, dtype, length), _rows(rng, dtype, 77)):
                for got, wanted in zip(fast(np.sort(table), x), search(np.sort(table), x), strict=True):
                    np.testing.assert_array_equal(got, wanted)


def _beside_complex(x, t):
    z = np.exp(1j * x)
    results = z[np.searchsorted(np.sort(t), x)], z[x > 0].sum(), np.maximum.accumulate(x) * z
    return *map(np.imag, results), np.isin(x, t)


def _in_a_loop(x, t):
    def step(carry, item):
        carry = np.sort(np.roll(carry, 1) * item)
        return carry, (np.searchsorted(carry, item), np.argmax(carry * t), carry[carry > 0].sum())

    last, rows = cs.scan(step, t, x)
    return last, *rows


@pytest.mark.parametrize("function", [_beside_complex, _in_a_loop])
def test_kernels_of_their_own_work_in_any_program(function):
    args, types = (normal(90, dtype="f8"), normal(70, dtype="f8")), (cs.f64[90], cs.f64[70])
    assert_same(compiled(function, *types)(*args), cs.trace(function, *types)(*args), 1e-9)
