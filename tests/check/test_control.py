"""The conditions of a branch are asked only where it runs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cospan as cs
from cospan import bool_, f32, f64
from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.check import check
from cospan.check.lower import lower
from cospan.passes.decompose import decompose


def runs(function, *types):
    """The function untyped, typed, optimised and compiled."""
    typed = cs.trace(function, *types)
    return cs.trace(function), typed, cs.optimize(typed), typed.compile()


GUARDED = [
    (lambda n: n > 0, lambda x: x.max()),
    (lambda n: n != 0, lambda x: x[-1] * (12 // x.shape[0])),
    (lambda n: (n > 2) & (n < 5), lambda x: x[2] + x[[1, -3]].sum()),
    (lambda n: (n % 2 == 0) & (n > 1), lambda x: x.reshape(-1, 2)[0, 1]),
    (lambda n: n >= 3, lambda x: x[:3] @ np.ones(3, np.float32)),
    (lambda n: n >= 1, lambda x: x[: 6 // x.shape[0]].sum()),
]


@pytest.mark.parametrize(("test", "branch"), GUARDED)
def test_a_predicate_on_sizes_discharges_the_conditions_of_its_branch(test, branch):
    def f(x):
        return cs.cond(test(x.shape[0]), branch, lambda x: np.float32(-1), x)

    assert cs.trace(f, f32["n"]).check().conditions == ()
    for run in runs(f, f32["n"]):
        for n in range(6):
            x = np.arange(1, n + 1, dtype=np.float32)
            assert_array_equal(run(x), branch(x) if test(n) else np.float32(-1), strict=True)


def test_a_python_number_takes_the_dtype_of_a_branch_that_cannot_run():
    diagram = cs.trace(lambda x: cs.cond(x.shape[0] == 0, lambda: 0.0, lambda: x.max()), f32["n"])
    assert_array_equal(diagram(np.ones(0, np.float32)), np.float32(0), strict=True)


def test_a_branch_may_have_its_shape_only_where_it_runs():
    def f(x):
        return cs.cond(x.shape[0] >= 2, lambda: x[:2], lambda: np.zeros(2))

    for run in cs.trace(f), cs.trace(f, f64["n"]), cs.trace(f).compile(f64["n"]):
        assert [run(np.ones(n)).tolist() for n in (1, 3)] == [[0, 0], [1, 1]]


def test_what_a_predicate_on_sizes_leaves_open_is_tested_on_entry_where_it_holds():
    for run in runs(lambda x: cs.cond(x.shape[0] > 1, lambda: x[3], lambda: x.sum()), f64["n"]):
        assert [run(np.ones(n)) for n in (0, 1, 4)] == [0, 1, 1]
        with pytest.raises(cs.CheckError):
            run(np.ones(2))


def picks(flag, x):
    return cs.cond(flag, lambda: x[2] * x.max(), lambda: x.sum())


def test_a_predicate_on_values_tests_the_conditions_of_the_branch_that_it_takes():
    def waits(flag, x):
        return picks(flag, x.reshape(len(x)))

    assert cs.trace(picks, bool_[()], f64["n"]).check().conditions == ()
    for run in *runs(picks, bool_[()], f64["n"]), cs.trace(waits):
        assert [run(np.False_, np.ones(n)) for n in (0, 2, 3)] == [0, 2, 3]
        assert run(np.True_, np.arange(4.0)) == 6
        with pytest.raises(IndexError, match="cond took its true branch, which"):
            run(np.True_, np.ones(2))


def test_gradients_and_batches_keep_the_test():
    slope = cs.grad(cs.trace(lambda x, flag: picks(flag, x)))
    for run in slope, slope.compile(f64["n"], bool_[()]):
        assert run(np.ones(2), np.False_).tolist() == [1, 1]
        with pytest.raises(IndexError):
            run(np.ones(2), np.True_)
    rows = cs.vmap(cs.trace(picks))
    for run in rows, rows.compile(bool_["b"], f64["b", "n"]):
        assert run(np.array([False, False]), np.ones((2, 2))).tolist() == [2, 2]
        with pytest.raises(IndexError):
            run(np.array([False, True]), np.ones((2, 2)))


def test_a_cond_on_arrays_runs_only_its_branch():
    assert cs.cond(False, np.max, np.sum, np.ones(0)) == 0


def test_a_branch_that_no_declared_size_allows_is_refused():
    with pytest.raises(cs.CheckError, match="index 2"):
        cs.trace(picks, bool_[()], f64[2])


@pytest.mark.frameworks
def test_jax_does_not_trace_a_branch_that_these_sizes_rule_out():
    import jax

    fast = jax.jit(cs.trace(picks, bool_[()], f32["n"]))
    assert [float(fast(np.False_, jax.numpy.ones(n, "float32"))) for n in (0, 2, 3)] == [0, 2, 3]


def test_numbers_that_sizes_choose_stay_python_numbers():
    def f(x):
        n = x.shape[0]
        return x[: cs.cond(n > 0, lambda: 4 // n, lambda: 1)] * cs.cond(n > 2, lambda: n / 2, lambda: 3.0)

    waits = cs.trace(lambda x: f(x.reshape(len(x))))
    for run in *runs(f, f32["n"]), waits:
        for n, wanted in (0, []), (2, [3, 3]), (3, [1.5]):
            assert_array_equal(run(np.ones(n, np.float32)), np.float32(wanted), strict=True)


def test_generated_python_names_the_condition_of_a_branch():
    source, module = cs.to_python(cs.trace(picks, bool_[()], f64["n"])), {}
    exec(source, module)
    assert module["picks"](np.False_, np.ones(2)) == 2
    with pytest.raises(IndexError, match="cond took its true branch, which needs"):
        module["picks"](np.True_, np.ones(2))


def test_a_target_with_no_guard_tests_the_condition_by_a_lookup():
    program = lower(check(cs.trace(picks).graph, (bool_[()], f64["n"])))
    plain = decompose(program, lambda node: node.op.kind != "guard")
    assert ["guard" in {node.op.kind for node in each.steps} for each in (program, plain)] == [True, False]
    assert Interpreter(plain, {"n": 2})([np.False_, np.ones(2)])[0] == 2
    with pytest.raises(IndexError):
        Interpreter(plain, {"n": 2})([np.True_, np.ones(2)])
