"""The interpreter at its boundary, and the NumPy meaning of the primitives that NumPy lacks."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest

import cospan as cs
from cospan import f32
from cospan.backends.numpy.interpreter import RUNS_BEFORE_UNROLLING
from cospan.ops import numerics

INTEGERS = ["i1", "i8", "u1", "u8"]


def test_inputs_are_never_written_and_results_never_change():
    x = np.arange(4096.0)
    kept = x.copy()
    results = cs.trace(lambda x: (x, x[::2], x.reshape(2, -1), np.exp(-x) + 1, cs.constant(np.ones(2))))(x)
    assert (x == kept).all()
    assert not any(np.shares_memory(result, x) for result in results)
    assert all(result.flags.writeable for result in results)
    assert not np.shares_memory(*(cs.exp >> cs.Copy())(x / 4096))


def test_reusing_arrays_spares_those_that_a_view_still_needs():
    def function(x):
        y = x + 1
        view = y.reshape(2, -1)
        return y * 2, view + 0

    x = np.arange(4096.0)
    for got, expected in zip(cs.trace(function)(x), function(x)):
        assert (got == expected).all()


def test_strided_read_only_and_swapped_inputs():
    x = np.arange(12, dtype=">f4").reshape(3, 4).T[::-1]
    x.flags.writeable = False
    assert (cs.trace(lambda x: x + x, f32["a", "b"])(x) == 2 * x).all()


def test_records_are_dicts():
    swap = cs.trace(lambda r: {"a": r["b"], "b": {"c": r["a"] + 1}})
    result = swap({"b": np.ones(2), "a": np.zeros(1)})
    assert (result["a"].tolist(), result["b"]["c"].tolist()) == ([1, 1], [1])
    with pytest.raises(cs.CheckError, match="no field 'a'"):
        swap({"b": np.ones(2)})


def test_an_index_out_of_range_names_the_line():
    pick = cs.trace(lambda x, i: x[i])
    with pytest.raises(IndexError, match=r"index 5 .*\n.*x\[i\]"):
        pick(np.ones(3), np.array([0, 5]))
    with pytest.raises(IndexError):
        pick(np.ones(3), np.array([2**64 - 1], "u8"))


@pytest.mark.parametrize(("first", "second"), list(itertools.product(INTEGERS, repeat=2)))
def test_integers_compare_exactly(first, second):
    a, b = (
        np.array([np.iinfo(t).min, np.iinfo(t).max, np.iinfo(t).max - 1, 2**6], t) for t in (first, second)
    )
    a = a[:, None]
    for compare in (lambda a, b: a < b, lambda a, b: a == b, lambda a, b: (a >= -1) & (b != 2**63)):
        assert (cs.trace(compare)(a, b) == compare(a, b)).all()


def test_a_python_int_must_fit():
    with pytest.raises(cs.CheckError, match="cannot hold 300 in u8"):
        cs.trace(lambda x: x + 300)(np.ones(1, "u1"))


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-15), ("f4", 3e-7)])
def test_erf(dtype, tolerance):
    x = np.concatenate([np.linspace(-7, 7, 5001), [1e-30, -0.0, np.inf, -np.inf, np.nan]]).astype(dtype)
    np.testing.assert_allclose(cs.erf(x), [math.erf(value) for value in x], rtol=tolerance)


def test_multiply_high():
    a, b = np.random.default_rng(0).integers(0, 2**64, (2, 200), dtype="u8")
    assert numerics.multiply_high(a, b).tolist() == [int(x) * int(y) >> 64 for x, y in zip(a, b)]


@pytest.mark.parametrize("value", ["text", None, [[1], [2, 3]], np.ones(2, "m8[s]"), np.ma.ones(2)])
def test_what_is_not_an_array_is_refused(value):
    with pytest.raises(cs.CheckError):
        cs.Id()(value)


def test_python_values_take_the_declared_types_as_they_do_natively():
    diagram = cs.trace(lambda x, n, scale: x[:n] * scale, f32["m"], cs.Dim("n"), float)
    for run in diagram, diagram.compile():
        np.testing.assert_array_equal(
            run([1, 2, 3], np.int64(2), np.float32(0.5)), np.float32([0.5, 1]), strict=True
        )


@pytest.mark.parametrize("constant", [np.ma.array([1.0, 2.0], mask=[0, 1]), [[1], [2, 3]]])
def test_a_constant_must_be_a_plain_array(constant):
    with pytest.raises(cs.CheckError, match=r"lose its mask|not an array"):
        cs.trace(lambda x: x + constant)


@pytest.mark.parametrize("dtype", [cs.f16, cs.bf16, cs.f32])
def test_the_sign_of_negative_zero_is_positive_zero(dtype):
    assert not np.signbit(cs.sign(np.array([-0.0]).astype(dtype)).astype("f4")).any()


def test_an_unrolled_plan_names_the_line_that_failed():
    @cs.trace
    def pick(x, i, j):
        first = x[i]
        return first + x[j]

    x, good, bad = np.arange(3.0), np.array([1]), np.array([7])
    for _ in range(RUNS_BEFORE_UNROLLING + 1):
        assert pick(x, good, good) == 2
    with pytest.raises(IndexError, match=r"index 7 .*\n.*first = x\[i\]"):
        pick(x, bad, good)
    with pytest.raises(IndexError, match=r"index 7 .*\n.*first \+ x\[j\]"):
        pick(x, good, bad)


def test_an_unrolled_plan_drops_each_array_after_its_last_use():
    @cs.trace
    def chain(x):
        for _ in range(20):
            x = np.cumsum(x)
        return x

    x = np.zeros(10_000)
    for _ in range(RUNS_BEFORE_UNROLLING):
        chain(x)
    tracemalloc.start()
    chain(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert x.nbytes <= peak < 4 * x.nbytes
