"""Every primitive, compiled for each vector width, against NumPy.

Guard pages make any stray access a crash.
"""

import os

import ml_dtypes
import numpy as np
import pytest

import cospan as cs
from cospan import f32, i64
from tests.backends.llvm.compiled_tools import (
    assert_same,
    check,
    compiled,
    loops_of,
    normal,
    rng,
    softmax,
    type_of,
)
from tests.backends.llvm.kernel_tools import TARGETS, name_of

pytestmark = pytest.mark.emulated

DTYPES = [*["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"], ml_dtypes.bfloat16]
SHAPES = [(1, 1), (3, 7), (9, 32), (5, 77), (300, 1031)]


@pytest.fixture(autouse=True, params=TARGETS, ids=name_of)
def every_target_between_guard_pages(request, monkeypatch):
    monkeypatch.setenv("COSPAN_TARGET", request.param.name)
    if os.name == "posix":
        monkeypatch.setenv("COSPAN_GUARD_PAGES", "before" if request.param.name == "sse2" else "after")


def test_every_primitive_has_a_rule():
    from cospan.backends.llvm.lowering.rules import RULES
    from cospan.ops import PRIMITIVES

    assert set(PRIMITIVES) <= set(RULES)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_maps_reduces_sorts_and_multiplies(dtype):
    def function(x, y):
        picked = np.where(x > y, x, x * y + y)
        return (
            picked,
            x.max(axis=0),
            x.min(axis=1),
            x.argmax(axis=1),
            np.argsort(x, kind="stable"),
            x[:, :3] @ y[:3],
        )

    x, y = (rng.integers(0, 4, (5, 37)).astype(dtype) for _ in range(2))
    types = [cs.types.tensors.as_dtype(x.dtype)[5, 37]] * 2
    assert_same(compiled(function, *types)(x, y), cs.trace(function, *types)(x, y), 0)


@pytest.mark.parametrize(
    "function",
    [
        softmax,
        lambda x: (x.sum(axis=0), x.sum(), x.max(), (1 + x / 99).prod(axis=0), x.mean(axis=1)),
        lambda x: (x.argmax(axis=0), x.argmin(axis=1), np.argsort(x, axis=0, kind="stable")),
        lambda x: (np.cumsum(x, axis=0), np.cumsum(x, axis=1), np.cumprod(1 + x / 99, axis=1)),
        lambda x: (x.T + 1, x[::-1, ::2] * 2, x.T.reshape(-1), x[1:] - x[:-1], x, x),
        lambda x: np.concatenate([-x[:, 1:], x[:, :1], np.tanh(x)], axis=1),
        lambda x: (x @ x.T, (x.T @ x).T, x @ x[0], softmax(x @ x.T / 30) @ x),
    ],
)
def test_one_program_serves_all_sizes(function):
    fast = compiled(function, f32[cs.Dim("n", min=1), cs.Dim("d", min=1)])
    for shape in SHAPES:
        x = normal(*shape)
        assert_same(fast(x), function(x), 2e-3)


def test_static_sizes_with_every_kind_of_tail():
    for columns in (3, 8, 10, 33, 50):
        check(lambda x: (softmax(x), x.sum(axis=0)), normal(4, columns))


def test_empty_arrays():
    def function(x, i):
        return x.sum(axis=0), x.prod(axis=1), x.T @ x, x + x.sum(axis=1, keepdims=True), np.take(x, i, axis=1)

    fast = compiled(function, f32["n", "d"], i64["k"])
    for shape in [(0, 3), (3, 0), (0, 0)]:
        args = normal(*shape), np.zeros(0, "i8")
        assert_same(fast(*args), function(*args))
        check(function, *args)


def test_nan_wins_in_extremes_and_sorts_last():
    x = normal(4, 70)
    x[0, 69] = x[1, 3] = x[1, 40] = np.nan
    x[2] = -np.inf
    check(lambda x: (x.max(axis=1), x.min(axis=0), x.argmin(axis=1), np.argsort(x, kind="stable")), x)


def test_long_rows_sort_stably():
    def function(*arrays):
        return tuple(np.argsort(x, kind="stable") for x in arrays)

    special = rng.choice([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1, 5e-324], (2, 300))
    words = rng.integers(0, 2**64, (2, 300), "u8")
    check(function, special, normal(1000), words, words.view("i8"), words.astype("i1"), np.zeros(200, "f4"))
    ends = rng.choice(np.array([-(2**63), 2**63 - 1, -1, 0, 2**40]), 5000)
    check(function, special.astype("f4"), special.astype("f2"), ends, ends << 20, rng.standard_normal(70_000))


def test_a_tall_product_rounds_alike_on_any_number_of_threads():
    x, function = normal(20_001, 24), cs.trace(lambda x: np.tanh(x.T @ x / 9999), f32["n", "d"])
    alone, together = (function.compile(threads=count)(x) for count in (1, 4))
    assert np.array_equal(alone, together)
    assert_same(alone, function(x), 1e-4)


def test_a_long_sum_keeps_its_precision():
    x = np.full((1 << 21, 2), 0.1, "float32")
    got = compiled(lambda x: (x.sum(), x.sum(axis=0)), f32["n", 2])(x)
    assert_same(got, (x.sum(dtype="f8").astype("f4"), x.sum(axis=0, dtype="f8").astype("f4")), 1e-5)


def test_large_reductions_to_one_number():
    def function(x):
        return x.sum(), x.max(keepdims=True), x.reshape(-1).argmin(), (x > 0).sum(), (x.T * 2).min()

    check(function, normal(1000, 300))
    fast = compiled(function, f32[cs.Dim("n", min=1), 512])
    for x in (normal(1, 512), normal(700, 512)):
        assert_same(fast(x), function(x), 1e-3)


def test_transposes_of_several_axes():
    def function(x):
        return x.transpose(2, 1, 0) + 1, x.swapaxes(1, 2) * x[:, :1, :1], x.transpose(1, 2, 0)

    x = normal(19, 35, 50)
    check(function, x)
    check(function, x, types=[f32["a", cs.Dim("b", min=1), cs.Dim("c", min=1)]])


def test_running_totals_of_halves_are_kept_in_f32():
    fast = compiled(lambda x, y: (np.cumsum(x)[-1], np.cumprod(y)[-1]), cs.f16[4000], cs.f16[4])
    assert fast(np.ones(4000, "f2"), np.float16([200, 200, 200, 0])) == (4000, 0)


def test_gathers_wrap_once_and_check_their_indices():
    def function(x, i):
        return np.take(x, i, axis=0), np.take(x, i, axis=1) * 2, np.take_along_axis(x, i[:, None], axis=1)

    x = normal(5, 40)
    fast = check(function, x, np.array([0, -1, 4, -5, 2]), types=(f32["n", "d"], i64["n"]))
    for wrong in (5, -6, 2**62):
        with pytest.raises(IndexError, match=f"index {wrong} is out of bounds .* size 5"):
            fast(x, np.array([0, 1, wrong, 2, 3]))
    with pytest.raises(IndexError):
        compiled(lambda x, i: np.take(x, i), f32[3], cs.u64[1])(normal(3), np.array([2**64 - 1], "u8"))


@pytest.mark.parametrize("axis", [0, 1])
def test_scatter_adds_every_repeat(axis):
    x, indices = normal(6, 37), np.array([1, -1, 1, 0, 1])
    gradient = cs.grad(cs.trace(lambda x, i: (np.take(x, i, axis=axis) ** 2).sum()))
    wanted = np.zeros_like(x)
    np.add.at(wanted, (slice(None),) * axis + (indices,), 2 * np.take(x, indices, axis=axis))
    assert_same(gradient.compile(f32["n", "d"], i64["k"])(x, indices), wanted)


def test_update_slice_is_pure_and_checked():
    def function(x, start):
        doubled = x * 2
        return cs.update_slice(doubled, doubled[:2] + 1, start, axis=0), doubled

    x, fast = normal(5, 3), compiled(function, f32[5, 3], i64[()])
    assert_same(fast(x, np.int64(1)), (np.concatenate([2 * x[:1], 2 * x[:2] + 1, 2 * x[3:]]), 2 * x))
    for start in (-1, 4):
        with pytest.raises(IndexError, match=f"at {start} is out of bounds"):
            fast(x, np.int64(start))


def test_integers_refuse_negative_powers():
    fast = check(lambda x, y: x**y, np.arange(-4, 5), np.arange(9))
    with pytest.raises(ValueError, match="negative integer powers"):
        fast(np.arange(9), np.arange(-1, 8))


def test_bound_weights_in_every_layout_and_precision():
    w, half = normal(70, 33), normal(33, 70).astype(ml_dtypes.bfloat16)

    def function(x):
        return x @ w, x @ w[::-1, 2:9], (x @ w).T, x @ cs.constant(half).astype("float32").T

    fast = compiled(function, f32["n", 70])
    for rows in (1, 2, 50):
        x = normal(rows, 70)
        assert_same(fast(x), (x @ w, x @ w[::-1, 2:9], (x @ w).T, x @ half.astype("f4").T))


@pytest.mark.parametrize("k, n, dtype", [(3, 10, "f4"), (10, 128, "f4"), (37, 83, "f4"), (6, 37, "f8")])
def test_small_products_of_every_shape(k, n, dtype):
    bound = normal(k, n).astype(ml_dtypes.bfloat16 if dtype == "f4" else dtype)

    def function(x, y, z):
        weights = (cs.constant(bound) if isinstance(x, cs.Wire) else bound).astype(dtype)
        return x @ y + 1, x @ z.T, x @ weights, np.stack([x, -x]) @ np.stack([z.T, y])[:, ::-1, ::-1]

    y, z = normal(k, n, dtype=dtype), normal(n, k, dtype=dtype)
    check(lambda x, y: x.T @ y, normal(k, 13, dtype=dtype), y)
    fast = compiled(function, type_of(y).with_shape((cs.Dim("m"), k)), type_of(y), type_of(z))
    for m in (0, 1, 3, 8, 9, 29, 700):
        x = normal(m, k, dtype=dtype)
        assert_same(fast(x, y, z), function(x, y, z))


def test_cond_runs_only_the_branch_taken():
    def function(x, i):
        return cs.cond(i < 3, lambda x, i: np.take(x, i) + x, lambda x, i: -x, x, i)

    x, fast = normal(3), compiled(function, f32[3], i64[()])
    assert_same(fast(x, np.int64(2)), x[2] + x)
    assert_same(fast(x, np.int64(7)), -x)


def test_scan_carries_and_stacks():
    w = normal(8, 8) / 3

    def function(h, xs):
        def step(h, x):
            h = np.tanh(h @ w + x)
            return h, h.sum(axis=1)

        return cs.scan(step, h, xs)

    fast = compiled(function, f32[2, 8], f32["t", 2, 8])
    for steps in (0, 1, 9):
        start, xs = normal(2, 8), normal(steps, 2, 8)
        h, sums = start, np.empty((steps, 2), "f4")
        for t, x in enumerate(xs):
            h = np.tanh(h @ w + x)
            sums[t] = h.sum(axis=1)
        assert_same(fast(start, xs), (h, sums))


def test_carries_may_swap_and_transpose():
    def function(a, b, n):
        return cs.while_loop(lambda c: c[2] > 0, lambda c: (c[1], (c[0] + c[1]).T, c[2] - 1), (a, b, n))

    fast = compiled(function, i64[9, 9], i64[9, 9], i64[()])
    a, b = first, second = rng.integers(0, 9, (2, 9, 9))
    for rounds in range(4):
        assert_same(fast(first, second, np.int64(rounds)), (a, b, np.int64(0)))
        a, b = b, (a + b).T


@pytest.mark.parametrize(("m", "n"), [(70, 70), (64, 70), (70, 69), (70, 72)])
def test_a_product_whose_transposed_copy_takes_many_pages_of_stack(m, n):
    check(lambda x, y: x @ y.T, normal(m, 300), normal(n, 300))
    check(lambda x: x @ x.T, normal(n, 300))


@pytest.mark.parametrize("mode", ["valid", "same"])
def test_a_complex_filter_holds_no_matrix_of_windows(mode):
    x, taps = normal(6000, dtype="f8").view("c16"), normal(200, dtype="f8").view("c16")
    fast = compiled(lambda x, taps: np.convolve(x, taps, mode), type_of(x), type_of(taps))
    np.testing.assert_allclose(fast(x, taps), np.convolve(x, taps, mode), atol=1e-11)
    assert sum(fast._machine._layouts.at({}, 2).slots) < 8 * x.nbytes


def test_windows_are_converted_once_for_each_sample():
    fast = compiled(lambda x, taps: np.convolve(x, taps, "valid"), f32["n"], cs.f64["k"])
    for n, k in (1, 1), (9, 9), (40, 1), (3000, 200):
        x, taps = normal(n), normal(k, dtype="f8")
        np.testing.assert_allclose(fast(x, taps), np.convolve(x, taps, "valid"), atol=1e-11)
    assert sum(fast._machine._layouts.at({"n": n, "k": k}, 2).slots) < 8 * x.nbytes


def test_a_complex_row_times_a_transposed_or_computed_matrix():
    def products(v, a):
        return v @ a.mT, v @ a.conj().mT

    v, a = normal(2, 1, 14, dtype="f8").view("c16"), normal(3, 1, 5, 14, dtype="f8").view("c16")
    for got, wanted in zip(compiled(products, type_of(v), type_of(a))(v, a), products(v, a), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-13)


def test_definitions_with_routines_of_their_own_fuse():
    def function(x, whole):
        return (
            np.log10(x * x) + np.log2(whole + 9) * np.log2(len(x)),
            np.gcd(whole, -12),
            np.lcm(whole, whole.T),
        )

    fast = check(function, normal(37), np.arange(-8, 29)[:, None])
    assert "log10" in str(loops_of(fast)) and "power" not in str(loops_of(fast))


@pytest.mark.parametrize("search", [np.any, np.all, np.argmax, np.argmin])
def test_a_search_of_bools_stops_at_the_first_that_decides(search):
    def searches(x):
        return search(x, axis=1), search(x[0]), search(x[:, ::-1] * 2.0 > 1, axis=1), search(x.astype("u1"))

    symbolic = compiled(searches, cs.bool_["m", "n"])
    for length in (1, 63, 64, 65, 256, 333, 200_001):
        fast = compiled(searches, cs.bool_[3, length]) if length == 333 else symbolic
        for place in {0, length // 2, length - 1, length}:
            x = np.zeros((3, length), bool)
            x[0, place::70] = x[2, place:] = True
            for flags in (x, ~x):
                assert_same(fast(flags), searches(flags))
