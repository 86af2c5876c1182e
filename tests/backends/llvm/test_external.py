"""Native code calls back into Python for a primitive that has no kernel."""

import _thread
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cospan as cs
from cospan import f64, i64

X = np.random.default_rng(0).normal(size=(5, 5))


@cs.primitive(f64["n", "n"], f64["n"], results=f64["n"])
def solve(a, b):
    return np.linalg.solve(a, b)


@cs.primitive(f64["n"], results=[f64["n"], i64["bins"], f64[()]])
def survey(x, *, bins):
    return x[::-1], np.histogram(x, bins, (-9, 9))[0], x.sum()


def hooked(hook):
    """A primitive that gives what a hook makes of its argument."""
    return cs.primitive(lambda x: x, name="hooked")(lambda x: hook(x))


def test_one_binary_for_all_sizes_with_strided_operands_and_several_results():
    def function(a, b):
        back, counts, total = survey(np.tanh(b)[::2], bins=len_of(b) + 1)
        return solve(a.T, a[-1]) * total, back + 1, counts

    def len_of(x):
        return x.shape[0]

    n = cs.Dim("n", min=1)
    fast = cs.trace(function, f64[n, n], f64[n]).compile()
    for size in (5, 1, 2, 5):
        a, b = X[:size, :size], X[0, :size]
        for result, wanted in zip(fast(a, b), function(a, b), strict=True):
            assert_allclose(result, wanted)
    report = fast.explain(X, X[0])
    assert [each.loops for each in report.kernels if each.is_external] == [(("survey",),), (("solve",),)]
    assert all(each.seconds > 0 for each in report.kernels if each.is_external)
    assert "2 calls back into Python" in repr(report) and "user." not in repr(report)


def test_in_branches_and_loops():
    seen = []
    halve = hooked(lambda x: seen.append(x) or x / 2)

    def function(rows):
        last, stack = cs.scan(lambda carry, row: (halve(carry + row), halve(row)), rows[0], rows)
        small = cs.while_loop(lambda x: np.abs(x).max() > 0.1, lambda x: halve(x), last)
        return cs.cond(small[0] > 0, lambda x: halve(x), lambda x: x, small), stack

    diagram = cs.trace(function, f64[5, "k"])
    fast = diagram.compile()
    for rows in (X, -X):
        wanted, given = diagram(rows), seen.copy()
        seen.clear()
        for result, expected in zip(fast(rows), wanted):
            assert_allclose(result, expected)
        assert_allclose(seen, given)  # The arguments that it kept are still what they were.
        assert not any(each.flags.writeable for each in seen)
        seen.clear()


@pytest.mark.parametrize(
    "error", [ValueError("mine"), IndexError("mine"), KeyboardInterrupt(), SystemExit(3)]
)
def test_an_exception_comes_through_and_leaves_the_state(error):
    def refuse_negatives(x):
        if x.min() < 0:
            raise error
        return x

    check = hooked(refuse_negatives)
    fast = cs.trace(lambda total, x: (total + x, check(x)), f64[2], f64[2]).compile(state={0: 0})
    for _ in range(2):
        fast(np.ones(2))
        with pytest.raises(type(error)) as caught:
            fast(-np.ones(2))
        assert caught.value is error
    assert fast.state[0].tolist() == [2, 2]


def test_ctrl_c_stops_a_loop_of_callbacks():
    interrupt = hooked(lambda x: _thread.interrupt_main() or x)
    with pytest.raises(KeyboardInterrupt):
        cs.trace(lambda x: cs.while_loop(lambda x: x > 0, lambda x: interrupt(x), x), f64[()]).compile()(1.0)


def test_results_are_verified():
    for wrong in (lambda x: x[1:], lambda x: x.astype("f4"), lambda x: None):
        with pytest.raises(cs.CospanError, match=r"hooked gave .*, but its type rule says f64\[n\]"):
            hooked(wrong).compile(f64["n"])(X[0])


def test_equal_code_calls_each_programs_own_function():
    down, up = (hooked(function).compile(f64["n"]) for function in (np.floor, np.ceil))
    assert_array_equal([down(X[0]), up(X[0])], [np.floor(X[0]), np.ceil(X[0])])


def test_a_callback_may_call_its_own_program():
    inner = hooked(lambda x: x if x[0] > 20 else fast(np.tile(x, 2))[: len(x)])
    fast = cs.trace(lambda x: inner(x * 2) + x, f64["n"]).compile()
    assert fast(np.array([3.0])).tolist() == [24 + 12 + 6 + 3]

    again = hooked(lambda x: stateful(x))
    stateful = cs.trace(lambda total, x: (total + x, again(x)), f64[2], f64[2]).compile(state={0: 0})
    with pytest.raises(cs.CospanError, match="with state cannot be called by one of its own primitives"):
        stateful(np.ones(2))


def test_threads_are_in_callbacks_at_the_same_time():
    barrier = threading.Barrier(3, timeout=60)
    meet = hooked(lambda x: x + 0 * barrier.wait())
    fast = cs.trace(lambda x: meet(np.exp(x)) * x, f64["n"]).compile()
    with ThreadPoolExecutor(3) as pool:
        assert_allclose(list(pool.map(fast, X[:3])), np.exp(X[:3]) * X[:3])
